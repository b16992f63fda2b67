//! Memory that the caller wraps, on either device.

use anyhow::Result;
use cubestep::{Buffer, DType, Device, Optimizer, Options, Parameter, Sgd};
use cubestep_tests::compare::{refused, same_bits};
use cubestep_tests::foreign::by_pointer;
use cubestep_tests::suite::{Case, list};

pub const CASES: &[Case] = list![
    pointers_of_any_alignment_leave_their_neighbours_alone,
    overlap_with_a_writer_is_refused_by_address,
    memory_that_is_wrapped_anew_for_each_step_is_checked_and_followed
];

pub fn sgd_on(weights: &Buffer) -> Result<Optimizer> {
    let mut optimizer = Optimizer::new(weights.device(), Sgd::new().lr(1.0), Options::new())?;
    optimizer.add([Parameter::adopted("w", weights)])?;
    Ok(optimizer)
}

fn pointers_of_any_alignment_leave_their_neighbours_alone(device: &Device) -> Result<()> {
    const LEN: usize = 5001;
    for (dtype, start) in [DType::F32, DType::Bf16]
        .into_iter()
        .flat_map(|dtype| (0..9).map(move |start| (dtype, start)))
    {
        // The gradient begins where the weights end.
        let mut numbers: Vec<_> =
            (0..start + 2 * LEN + 3).map(|index| (index % 97) as f32).collect();
        let whole = Buffer::from_f32(device, dtype, &numbers)?;
        // SAFETY: `whole` outlives both views.
        let [weights, grad] =
            [start, start + LEN].map(|at| unsafe { by_pointer(whole.slice(at..at + LEN)?) });
        let weights = weights?;
        sgd_on(&weights)?.step([&grad?])?;
        (start..start + LEN).for_each(|index| numbers[index] -= numbers[index + LEN]);
        same_bits("the allocation", &whole.read_f32()?, &numbers)?;
        same_bits("the weights", &weights.read_f32()?, &numbers[start..start + LEN])?;
    }
    Ok(())
}

fn overlap_with_a_writer_is_refused_by_address(device: &Device) -> Result<()> {
    let whole = Buffer::filled(device, 200, 1.0f32)?;
    // SAFETY: `whole` outlives each view.
    let view = |start: usize| unsafe { by_pointer(whole.slice(start..start + 100)?) };
    let mut optimizer = sgd_on(&view(0)?)?;
    refused(optimizer.step([&view(99)?]), "the gradient of \"w\" overlaps \"w\"")?;
    refused(optimizer.step([&whole.slice(1..101)?]), "overlaps \"w\"")?;
    refused(optimizer.add([Parameter::adopted("v", &view(50)?)]), "\"v\" overlaps \"w\"")?;
    refused(cubestep::divide(&view(100)?, &view(100)?, &view(1)?), "y overlaps a")?;
    same_bits("the allocation", &whole.read()?, &[1.0; 200])
}

/// Two lent tensors and their gradients take each combination of some places in one allocation, for two steps.
fn memory_that_is_wrapped_anew_for_each_step_is_checked_and_followed(
    device: &Device,
) -> Result<()> {
    const LEN: usize = 4;
    const STARTS: [usize; 5] = [0, 3, 4, 8, 12];
    let mut optimizer = Optimizer::new(device, Sgd::new().lr(1.0), Options::new())?;
    optimizer.add(["a", "b"].map(|name| Parameter::lent(name, LEN)))?;
    let whole = Buffer::zeros(device, 16)?;
    for choice in 0..STARTS.len().pow(4) {
        let starts =
            [0, 1, 2, 3].map(|digit| STARTS[choice / STARTS.len().pow(digit) % STARTS.len()]);
        let [a, b, grad_of_a, grad_of_b] = starts;
        let overlaps = [(a, b), (a, grad_of_a), (a, grad_of_b), (b, grad_of_a), (b, grad_of_b)]
            .iter()
            .any(|(written, other)| written.abs_diff(*other) < LEN);
        let mut numbers: Vec<_> = (1..=16).map(|number| number as f32).collect();
        whole.write(&numbers)?;
        for _ in 0..2 {
            // SAFETY: `whole` outlives each view.
            let views = starts.map(|start| unsafe { by_pointer(whole.slice(start..start + LEN)?) });
            let views = views.into_iter().collect::<Result<Vec<_>>>()?;
            let outcome =
                optimizer.step_lent([0, 1].map(|own| Some((&views[own], &views[own + 2]))));
            if overlaps {
                refused(outcome, "overlaps")?;
                continue;
            }
            outcome?;
            for index in 0..LEN {
                numbers[a + index] -= numbers[grad_of_a + index];
                numbers[b + index] -= numbers[grad_of_b + index];
            }
        }
        same_bits("the allocation", &whole.read()?, &numbers)?;
    }
    Ok(())
}
