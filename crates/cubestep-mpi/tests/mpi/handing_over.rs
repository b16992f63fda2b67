//! Jobs in which gradients are handed over as a backward pass makes them, and the jobs that only NCCL has.

use std::ffi::c_void;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cubestep::{Buffer, DType, Options};
use cubestep_foreign::CudaDevice;
use cubestep_foreign::cudarc::driver::result::stream::launch_host_function;
use cubestep_mpi::Transport;
use cubestep_tests::compare::{equal, refused, relatively_close};
use cubestep_tests::data::uniform;
use cubestep_tests::halves::rounded;
use cubestep_tests::oracle::widen;
use cubestep_tests::suite::list;

use crate::Rank;
use crate::model::{Grads, Pair, TENSORS, config, grads, options, step_plain, upload};
use crate::suite::Job;

pub const JOBS: &[Job] = list![
    ranks_may_hand_over_in_any_order_and_outlive_a_mistake,
    gradients_may_stay_move_and_change_their_type,
    only_the_gradients_of_one_call_may_share_memory
];
pub const NCCL_JOBS: &[Job] = list![gradients_may_travel_in_their_own_16_bits];
pub const FOREIGN_JOBS: &[Job] = list![a_step_with_no_report_never_waits_for_the_device];

/// Each gradient with its name, from the last to the first.
fn backwards(given: &[Option<Buffer>]) -> Vec<(&'static str, &Buffer)> {
    TENSORS
        .iter()
        .zip(given)
        .filter_map(|(tensor, grad)| Some((tensor.0, grad.as_ref()?)))
        .rev()
        .collect()
}

fn ranks_may_hand_over_in_any_order_and_outlive_a_mistake(
    rank: &Rank,
    folder: &Path,
) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    refused(pair.sharded.queue_step(), "no rank has a gradient for any tensor")?;
    for step in 0..3 {
        // The second rank can send no bucket before its last gradient, and the third lacks a gradient.
        let of_rank = |of| {
            grads(step, of)
                .into_iter()
                .enumerate()
                .map(|(tensor, grad)| grad.filter(|_| (of, tensor) != (2, 4)))
                .collect()
        };
        let given = upload(&rank.device, &of_rank(rank.own))?;
        let mut order = backwards(&given);
        order.rotate_left(rank.own % 2);
        if step == 1 {
            // Only the first rank has started to send, and the step fails.
            pair.sharded.hand_over(order.iter().copied().filter(|_| rank.own == 0))?;
            refused(pair.sharded.save(folder, &Default::default()), "take the step first")?;
            refused(pair.sharded.step(&given), "the gradient of \"bias\" is listed twice")?;
            refused(
                pair.sharded.hand_over([order[0], ("hed", order[0].1)]),
                "tensor \"hed\" is missing",
            )?;
        }
        order.into_iter().try_for_each(|grad| pair.sharded.hand_over([grad]))?;
        pair.sharded.queue_step()?;
        let [got, want] =
            [pair.sharded.report()?, step_plain(&mut pair.plain, rank.count, of_rank)?]
                .map(|report| Vec::from_iter(report.norm));
        relatively_close("the norm", &got, &widen(&want), 1e-5)?;
    }
    pair.check(1e-5)
}

fn gradients_may_stay_move_and_change_their_type(rank: &Rank, _: &Path) -> Result<()> {
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    let zeros = || {
        TENSORS
            .iter()
            .map(|tensor| Buffer::zeros(&rank.device, tensor.1))
            .collect::<Result<Vec<_>, _>>()
    };
    let places = [zeros()?, zeros()?];
    let wide = DType::F32;
    let narrow = DType::Bf16;
    for (step, (place, dtype)) in
        (0..).zip([(0, wide), (0, wide), (1, wide), (1, narrow), (1, wide)])
    {
        let of_rank = |of| -> Grads {
            grads(step, of).into_iter().map(|grad| Some(rounded(dtype, &grad?))).collect()
        };
        let given = places[place].iter().zip(of_rank(rank.own).into_iter().flatten()).map(
            |(memory, values)| {
                let grad = Buffer::adopt(
                    &rank.device,
                    memory.handle().0.clone(),
                    dtype,
                    &[values.len()],
                    &[1],
                )?;
                grad.write_f32(&values).map(|()| grad)
            },
        );
        pair.sharded.step(&given.collect::<Result<Vec<_>, _>>()?)?;
        step_plain(&mut pair.plain, rank.count, of_rank)?;
    }
    pair.check(1e-5)
}

fn only_the_gradients_of_one_call_may_share_memory(rank: &Rank, _: &Path) -> Result<()> {
    // The norm lies within the embedding, and the head overlaps the embedding's end. The bias follows the head.
    const STARTS: [usize; 6] = [38_000, 0, 50, 38_100, 29_000, 100];
    let range = |tensor: usize| STARTS[tensor]..STARTS[tensor] + TENSORS[tensor].1;
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    let scratch = Buffer::zeros(&rank.device, 40_000)?;
    let given = (0..6).map(|tensor| scratch.slice(range(tensor))).collect::<Result<Vec<_>, _>>()?;
    let named = |tensor: usize| (TENSORS[tensor].0, &given[tensor]);
    let is_last = rank.own + 1 == rank.count;
    for (step, (index, owner)) in
        (0..).zip([(0, "embedding"), (5000, "embedding"), (37_999, "head")])
    {
        let values = |of: usize| uniform(10 * step + of as u64, scratch.len());
        scratch.write(&values(rank.own))?;
        // Only the last rank errs, and the step fails on all ranks.
        let message = format!("\"gain\" overlaps the gradient of {owner:?}, which an earlier call");
        pair.sharded.hand_over([1, 5, 4].map(named))?;
        if is_last {
            let within = scratch.slice(index..=index)?;
            refused(pair.sharded.hand_over([named(0), ("gain", &within)]), &message)?;
        }
        refused(pair.sharded.queue_step(), &message)?;

        pair.sharded.hand_over([1, 5, 4].map(named))?;
        [0, 2, 3].into_iter().try_for_each(|tensor| pair.sharded.hand_over([named(tensor)]))?;
        pair.sharded.queue_step()?;
        step_plain(&mut pair.plain, rank.count, |of| {
            (0..6).map(|tensor| Some(values(of)[range(tensor)].to_vec())).collect()
        })?;
    }
    // A step checks its own gradients too.
    pair.sharded.hand_over(is_last.then(|| named(1)))?;
    let only_the_head = (0..6).map(|tensor| (tensor == 4).then_some(&given[4]));
    refused(pair.sharded.step(only_the_head), "\"head\" overlaps the gradient of \"embedding\"")?;
    pair.check(1e-5)
}

fn gradients_may_travel_in_their_own_16_bits(rank: &Rank, _: &Path) -> Result<()> {
    for dtype in [DType::Bf16, DType::F16] {
        let options = Options::new().max_grad_norm(1.0);
        let mut pair = Pair::with(
            rank,
            config(rank, options).transport(Transport::Nccl(dtype)),
            options,
            DType::F32,
        )?;
        // Small multiples of 6, whose mean over 1, 2 or 3 ranks is exact in both types.
        let whole =
            |grad: Vec<f32>| grad.iter().map(|value| 6.0 * (value / 16_384.0).round()).collect();
        for step in 0..3 {
            let of_rank =
                |of| -> Grads { grads(step, of).into_iter().map(|grad| grad.map(whole)).collect() };
            let given = of_rank(rank.own)
                .into_iter()
                .flatten()
                .map(|grad| Buffer::from_f32(&rank.device, dtype, &grad));
            pair.sharded.step(&given.collect::<Result<Vec<_>, _>>()?)?;
            step_plain(&mut pair.plain, rank.count, of_rank)?;
        }
        // NCCL multiplies by a third that is rounded to the type.
        pair.check(if rank.count == 3 { 1.0 / 64.0 } else { 1e-5 })?;
        refused(
            pair.sharded.step(&upload(&rank.device, &grads(0, rank.own))?),
            &format!("holds f32, not {dtype}"),
        )?;
    }
    Ok(())
}

/// The stream is stopped while three steps are queued, so any wait would outlast the stop.
fn a_step_with_no_report_never_waits_for_the_device(rank: &Rank, _: &Path) -> Result<()> {
    static IS_STOPPED: AtomicBool = AtomicBool::new(true);
    unsafe extern "C" fn stop(_: *mut c_void) {
        let start = Instant::now();
        while IS_STOPPED.load(Ordering::SeqCst) && start.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        IS_STOPPED.store(false, Ordering::SeqCst);
    }
    let mut pair = Pair::new(rank, options(), DType::F32)?;
    pair.train(0..1)?;
    let given = (1..4)
        .map(|step| upload(&rank.device, &grads(step, rank.own)))
        .collect::<Result<Vec<_>>>()?;
    let stream =
        CudaDevice::of(&rank.device).context("the device is not foreign")?.stream().clone();
    stream.context().bind_to_thread()?;
    // SAFETY: the function uses no argument, and makes no call of CUDA's.
    unsafe { launch_host_function(stream.cu_stream(), stop, std::ptr::null_mut()) }?;
    for (given, lr) in given.iter().zip([0.02, 0.03, 0.04]) {
        pair.sharded.set_lr("vectors", lr)?;
        backwards(given).into_iter().try_for_each(|grad| pair.sharded.hand_over([grad]))?;
        pair.sharded.queue_step()?;
    }
    ensure!(IS_STOPPED.swap(false, Ordering::SeqCst), "the host waited for the device");
    for (step, lr) in (1..4).zip([0.02, 0.03, 0.04]) {
        pair.plain.set_lr("vectors", lr)?;
        step_plain(&mut pair.plain, rank.count, |of| grads(step, of))?;
    }
    equal("the skip", pair.sharded.report()?.skipped, false)?;
    pair.check(1e-5)
}
