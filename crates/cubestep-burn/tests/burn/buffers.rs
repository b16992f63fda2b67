//! What happens to Burn's buffers: their layouts, who shares them, and which thread steps.

use anyhow::{Result, ensure};
use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_cubecl::Cube;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubestep_burn::{AdamW, Config, Options};
use cubestep_tests::compare::{close, equal, relatively_close, same_bits};
use cubestep_tests::data::uniform;
use cubestep_tests::oracle::{self, widen};

use cubestep_tests::suite::on_new_thread;

use super::models::{Mixed, Tied};
use super::training::train;
use super::{Case, fails, list, parameters, random, values};

pub const CASES: &[Case] = list![
    any_layouts_of_weights_and_gradients_work,
    weights_that_nothing_else_holds_are_updated_in_place,
    a_clone_or_a_view_never_changes,
    steps_from_other_threads_are_right,
    a_failed_gradient_leaves_the_weights_whole,
];

const SHAPE: [usize; 3] = [2, 3, 5];

/// Dense, with padded rows, transposed, and permuted with padding.
const STRIDES: [[usize; 3]; 4] = [[15, 5, 1], [24, 8, 1], [15, 1, 3], [1, 20, 4]];

fn buffer_of<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    let tensor =
        tensor.without_autodiff().try_into_primitive::<Cube>().expect("it is on a CubeCL backend");
    tensor.client.clone().resolve_tensor_float::<CubeBackend>(tensor)
}

fn tensor_of(buffer: CubeTensor) -> Tensor<3> {
    let buffer = {
        use burn::backend::fusion::{NoOp, get_client, stream::StreamId};
        use burn::backend::ir::{BackendIr, InitOperationIr, OperationIr};
        let client = get_client::<CubeBackend>(&buffer.device);
        let id = client.register_tensor_handle(CubeBackend::float_tensor_handle(buffer));
        let init = InitOperationIr::create(SHAPE.into(), burn::tensor::DType::F32, || id);
        client
            .register(StreamId::current(), OperationIr::Init(init), NoOp::<CubeBackend>::new())
            .remove(0)
    };
    Tensor::from_primitive::<Cube>(buffer)
}

/// `logical`, laid out with `strides`, with NaN wherever there is no element.
fn laid_out(logical: &[f32], strides: [usize; 3], device: &Device) -> Tensor<3> {
    let mut memory = [f32::NAN; 64];
    for (i, &value) in logical.iter().enumerate() {
        memory[i / 15 * strides[0] + i / 5 % 3 * strides[1] + i % 5 * strides[2]] = value;
    }
    let flat = buffer_of(Tensor::<1>::from_data(memory, device));
    tensor_of(CubeTensor::new(
        flat.client,
        flat.handle,
        cubestep::cubecl::zspace::metadata::Metadata::new(SHAPE, strides),
        flat.device,
        flat.dtype,
    ))
}

fn any_layouts_of_weights_and_gradients_work(device: &Device) -> Result<()> {
    let start = uniform(0, 30);
    let mut model = STRIDES
        .map(|strides| Param::from_tensor(Tensor::from_inner(laid_out(&start, strides, device))))
        .to_vec();
    let mut optim =
        Config::new(AdamW::new()).options(Options::new().max_grad_norm(1.0)).init(&model)?;
    let mut want = oracle::Tensor::new(&start);
    // The first round meets each layout of weights as it was made. Each round's gradients lie otherwise.
    for round in 0..4 {
        let grad = uniform(1 + round as u64, 30);
        let mut grads = GradientsParams::new();
        for (index, param) in model.iter_mut().enumerate() {
            *param = param.clone().map(|old| {
                Tensor::from_inner(laid_out(&values(&old), STRIDES[index], device)).require_grad()
            });
            grads.register(param.id, laid_out(&grad, STRIDES[(index + round) % 4], device));
        }
        model = optim.step(0.1, model, grads);
        let norm = 2.0 * oracle::sumsq(&grad).sqrt();
        relatively_close("the norm", optim.report()?.norm.as_slice(), &[norm], 2e-6)?;
        want.advance(&AdamW::new().lr(0.1).into(), &grad, oracle::clip_factor(norm, 1.0));
    }
    for (index, weights) in parameters(&model).iter().enumerate() {
        close("weights", weights, &want.weights, 5e-6)?;
        close(
            "exp_avg",
            &optim.inner().read(&index.to_string(), "exp_avg", ..)?,
            &want.exp_avg,
            5e-6,
        )?;
    }
    Ok(())
}

fn weights_that_nothing_else_holds_are_updated_in_place(device: &Device) -> Result<()> {
    let mut model = Tied::new(device);
    let mut optim = Config::new(AdamW::new()).init(&model)?;
    let mut allocations = Vec::new();
    for _ in 0..3 {
        let grads = model.grads();
        model = optim.step(0.01, model, grads);
        allocations.push(buffer_of(model.decode.val()).handle.binding().claim_key().0);
    }
    ensure!(
        values(&model.encode.val()) != values(&Tied::new(device).encode.val()),
        "the weights did not move"
    );
    equal("the allocations", &allocations[1..], &[allocations[0]; 2])
}

fn a_clone_or_a_view_never_changes(device: &Device) -> Result<()> {
    type Hold = fn(&Param<Tensor<2>>) -> Tensor<2>;
    let holds: [Hold; 5] = [
        |param| param.clone().val(),
        |param| param.valid().val(),
        |param| param.val().detach().transpose(),
        |param| param.val().detach().reshape([16, 4]),
        |param| param.val().detach().narrow(0, 0, 4),
    ];
    for hold in holds {
        let mut model = Param::from_tensor(random(1, [8, 8], device));
        let mut optim = Config::new(AdamW::new()).init(&model)?;
        let held = hold(&model);
        let want = values(&hold(&Param::from_tensor(random(1, [8, 8], device))));
        let mut grads = GradientsParams::new();
        grads.register(model.id, random(2, [8, 8], device).inner());
        model = optim.step(0.1, model, grads);
        same_bits("what was held", &values(&held), &want)?;
        ensure!(values(&hold(&model)) != want, "the weights did not move");
    }
    Ok(())
}

fn steps_from_other_threads_are_right(device: &Device) -> Result<()> {
    let optim = || Config::new(AdamW::new().eps(1e-5)).init(&Mixed::new(device));
    let want = parameters(&train(&mut optim()?, Mixed::new(device), 0..9));
    let mut optim = optim()?;
    let mut model = Mixed::new(device);
    for first in [0, 3, 6] {
        // The step alone on another thread, then the passes too, then all of it here.
        let grads = model.grads(first);
        model = on_new_thread(|| optim.step(1e-3, model, grads));
        model = on_new_thread(|| train(&mut optim, model, first + 1..first + 2));
        model = train(&mut optim, model, first + 2..first + 3);
    }
    optim.report()?;
    parameters(&model)
        .iter()
        .zip(want)
        .try_for_each(|(got, want)| close("weights", got, &widen(&want), 1e-6))
}

/// A tensor of [`SHAPE`] that Burn could not compute.
fn failed(device: &Device) -> Tensor<3> {
    use burn::backend::ExecutionError;
    use burn::backend::fusion::FusionRuntime;
    use burn::backend::fusion::stream::{Operation, StreamId};
    use burn::backend::ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};

    #[derive(Debug)]
    struct Fail;
    impl<R: FusionRuntime> Operation<R> for Fail {
        fn execute(&self, _: &mut HandleContainer<R::FusionHandle>) -> Result<(), ExecutionError> {
            Err(ExecutionError::with_context("on purpose"))
        }
    }
    let any = random(0, SHAPE, device).without_autodiff().try_into_primitive::<Cube>();
    let client = any.expect("it is on a CubeCL backend").client.clone();
    let output =
        TensorIr::uninit(client.create_empty_handle(), SHAPE.into(), burn::tensor::DType::F32);
    let description = OperationIr::Custom(CustomOpIr::new("fail", &[], &[output]));
    Tensor::from_primitive::<Cube>(
        client.register(StreamId::current(), description, Fail).remove(0),
    )
}

/// A tensor of [`SHAPE`] that was never given memory, as after a failed allocation.
fn unallocated(device: &Device) -> Tensor<3> {
    let mut buffer = buffer_of(random(0, SHAPE, device));
    let handle = &buffer.handle;
    buffer.handle =
        cubestep::cubecl::server::Handle::new(handle.service, handle.stream, handle.size());
    tensor_of(buffer)
}

fn a_failed_gradient_leaves_the_weights_whole(device: &Device) -> Result<()> {
    let failures = [failed, unallocated];
    for failure in failures {
        let mut model = Param::from_tensor(random(1, SHAPE, device));
        let mut optim = Config::new(AdamW::new()).init(&model)?;
        let before = parameters(&model);
        let mut grads = GradientsParams::new();
        grads.register(model.id, failure(device));
        model = optim.step(0.1, model, grads);
        fails(optim.report(), "")?;

        let mut grads = model.val().sum().backward();
        model.grad_replace(&mut grads, failure(device));
        fails(optim.step_in_place(0.1, &mut model, grads).and_then(|()| optim.report()), "")?;
        same_bits("the weights", &values(&model.val()), &before[0])?;

        let grads = model.val().sum().backward();
        optim.step_in_place(0.1, &mut model, grads)?;
        optim.report()?;
        equal("the step count", optim.inner().step_count("")?, 1)?;
    }
    Ok(())
}
