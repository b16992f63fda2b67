//! Uses every public item of `cubestep` 0.1.0, as a user's program would. It is compiled and never run.
//!
//! Never edit this file. If it stops compiling, a change has broken users' programs.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use cubestep::cubecl::client::Client;
use cubestep::cubecl::server::{Handle, ServerError};
use cubestep::half::{bf16, f16};
use cubestep::{
    Adam, AdamW, Backend, Buffer, Code, DType, Device, Element, Error, ErrorKind, Footprint,
    GradientSlab, LossScale, MAX_BLOCKS, MAX_TENSORS, Measurement, MomentType, Moments, Optimizer,
    Options, PackedAdam, Parameter, Part, Precision, Recording, Report, Result, Rounding, Rule,
    Sgd, ShareSet, Step, Sumsq, TILE, Update,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

type Metadata = BTreeMap<String, String>;

/// Each of the types has all of the bounds.
macro_rules! implement {
    ([$($bounds:tt)*]: $($type:ty),* $(,)?) => {
        const _: () = {
            const fn has<T: $($bounds)*>() {}
            $(has::<$type>();)*
        };
    };
}

implement!([Debug + Send + Sync + 'static]:
    Adam, AdamW, Backend, Buffer, Code, DType, Device, Error, ErrorKind, Footprint, GradientSlab,
    LossScale, Measurement, MomentType, Moments<Buffer>, Moments<Vec<f32>>, Optimizer, Options,
    PackedAdam, Parameter<'static>, Part, Precision, Recording, Report, Rounding, Sgd, ShareSet, Step,
    Sumsq);
implement!([Clone]:
    Buffer, Device, Moments<Buffer>, Moments<Vec<f32>>, Parameter<'static>, Part, Report, ShareSet,
    Step, Sumsq);
implement!([Copy + PartialEq]: Adam, AdamW, LossScale, Measurement, Options, Sgd);
implement!([Copy + Eq]: Footprint, Precision);
implement!([Copy + Eq + Hash]: Backend, Code, DType, MomentType, Rounding);
implement!([PartialEq]: Moments<Vec<f32>>, Report, Sumsq);
implement!([Eq]: ShareSet);
implement!([Default]: Adam, AdamW, Footprint, Measurement, Options, Precision, Sgd);
implement!([Display]: Backend, DType, Device, Error, ErrorKind);
implement!([std::error::Error]: Error, ErrorKind);
implement!([From<ServerError>]: ErrorKind);
implement!([FromStr<Err = Error>]: Backend);
implement!([Rule + Serialize + DeserializeOwned]: Adam, AdamW, Sgd);
implement!([Update]: <Adam as Rule>::Update, <AdamW as Rule>::Update, <Sgd as Rule>::Update);
implement!([Element]: f32, u32, f16, bf16);

const SIZES: [usize; 3] = [TILE, MAX_BLOCKS, MAX_TENSORS];
const BACKENDS: &[Backend] = Backend::ALL;
const DEFAULT_GROUP: &str = Optimizer::DEFAULT_GROUP;
const RULE_NAMES: [&str; 3] = [Adam::NAME, AdamW::NAME, Sgd::NAME];
const ELEMENTS: [DType; 4] = [f32::DTYPE, u32::DTYPE, f16::DTYPE, <bf16 as Element>::DTYPE];

const EACH_BACKEND: [Backend; 6] =
    [Backend::Cuda, Backend::Rocm, Backend::Metal, Backend::Vulkan, Backend::Wgpu, Backend::Cpu];
const EACH_DTYPE: [DType; 4] = [DType::F32, DType::U32, DType::F16, DType::Bf16];
const EACH_CODE: [Code; 2] = [Code::Signed, Code::Square];
const EACH_MOMENT_TYPE: [MomentType; 3] = [MomentType::F32, MomentType::Bf16, MomentType::Block8];
const EACH_ROUNDING: [Rounding; 2] = [Rounding::MasterWeights, Rounding::Stochastic];
const EACH_LOSS_SCALE: [LossScale; 2] = [LossScale::Fixed(8f64), LossScale::Dynamic];

const ADAMW: AdamW = AdamW::new()
    .lr(1e-3f64)
    .betas((0.9f64, 0.99f64))
    .eps(1e-8f64)
    .weight_decay(0.1f64)
    .amsgrad(true)
    .maximize(true);
const ADAM: Adam = Adam::new()
    .lr(1e-3f64)
    .betas((0.9f64, 0.99f64))
    .eps(1e-8f64)
    .weight_decay(0.1f64)
    .amsgrad(true)
    .maximize(true);
const SGD: Sgd = Sgd::new()
    .lr(1e-3f64)
    .momentum(0.9f64)
    .dampening(0f64)
    .weight_decay(0.1f64)
    .nesterov(true)
    .maximize(true);
const PRECISION: Precision =
    Precision::new().moments(MomentType::Block8).f32_below(1usize).rounding(Rounding::Stochastic);
const MEASUREMENT: Measurement = Measurement(1f64);

fn settings(mut adamw: AdamW, mut adam: Adam, mut sgd: Sgd) {
    type OfAdam<'a> =
        (&'a mut f64, &'a mut (f64, f64), &'a mut f64, &'a mut f64, &'a mut bool, &'a mut bool);
    let AdamW { lr, betas, eps, weight_decay, amsgrad, maximize, .. } = &mut adamw;
    let _: OfAdam = (lr, betas, eps, weight_decay, amsgrad, maximize);
    let Adam { lr, betas, eps, weight_decay, amsgrad, maximize, .. } = &mut adam;
    let _: OfAdam = (lr, betas, eps, weight_decay, amsgrad, maximize);
    let Sgd { lr, momentum, dampening, weight_decay, nesterov, maximize, .. } = &mut sgd;
    let _: [&mut f64; 4] = [lr, momentum, dampening, weight_decay];
    let _: [&mut bool; 2] = [nesterov, maximize];

    let _: Options = Options::new()
        .max_grad_norm(1f64)
        .loss_scale(LossScale::Dynamic)
        .skip_nonfinite()
        .precision(PRECISION)
        .seed(1u64);
}

fn any_rule<R: Rule>(rule: &R, other: &mut R) {
    fn supertraits<T: Clone + Send + Sync + Serialize + DeserializeOwned + 'static>() {}
    fn update<U: Update + Send + Sync + 'static>() {}
    supertraits::<R>();
    update::<R::Update>();
    let _: &'static str = R::NAME;
    let _: &'static [&'static str] = rule.state();
    let _: Option<&'static [Code]> = rule.codes();
    let _: Result<Vec<f64>, ErrorKind> = rule.coefficients();
    let _: &mut f64 = other.lr_mut();
}

fn errors(error: &Error, result: Result<u8>) {
    let _: std::result::Result<u8, Error> = result;
    let _: &'static str = error.operation();
    let _: &ErrorKind = error.kind();
}

/// A user's rule returns these, so each must be made with exactly these fields.
fn each_error_kind(text: fn() -> String, path: fn() -> PathBuf, io: std::io::Error) -> Vec<ErrorKind> {
    vec![
        ErrorKind::Length { name: text(), len: 1usize, other: text(), expected: 2usize },
        ErrorKind::ElementType { name: text(), found: DType::U32, expected: DType::F32 },
        ErrorKind::Setting { name: text(), value: 1f64, expected: text() },
        ErrorKind::Range { name: text(), start: 1usize, end: 2usize, bounds: 0usize..1usize },
        ErrorKind::Layout { shape: vec![1usize], strides: vec![1usize], problem: text() },
        ErrorKind::Overlap { name: text(), other: text() },
        ErrorKind::Duplicate { name: text() },
        ErrorKind::Missing { name: text() },
        ErrorKind::Unexpected { name: text() },
        ErrorKind::Mismatch { name: text(), found: text(), expected: text() },
        ErrorKind::Combination { first: text(), second: text() },
        ErrorKind::TooLarge { name: text(), size: 2u64, limit: 1u64 },
        ErrorKind::ForeignDevice { name: text() },
        ErrorKind::ForeignStream { name: text() },
        ErrorKind::UnknownBackend { name: text() },
        ErrorKind::NotCompiled { backend: Backend::Cpu },
        ErrorKind::NoDevice { reason: text() },
        ErrorKind::Unsupported { feature: text() },
        ErrorKind::OutOfMemory { bytes: 1u64, reason: text() },
        ErrorKind::Device { reason: text() },
        ErrorKind::StaleRecording,
        ErrorKind::Corrupt { path: path(), reason: text() },
        ErrorKind::NewerVersion { path: path(), found: 2u32, supported: 1u32 },
        ErrorKind::Io { path: path(), error: io },
    ]
}

fn devices(device: &Device, backend: Backend, client: Client, dtype: DType) {
    let _: bool = backend.is_compiled();
    let _: Result<Backend> = "cpu".parse();
    let _: usize = dtype.size();
    let _: Result<Device> = Device::open(backend);
    let _: Result<Device> = Device::best();
    let _: Result<Device> = Device::from_client(client);
    let _: Result<Device> = device.restricted(1u64, 1usize);
    let _: &Client = device.client();
    let _: u64 = device.max_buffer_bytes();
}

fn buffers<T: Element>(device: &Device, buffer: &Buffer, handle: Handle, value: T, values: &[T]) {
    let (floats, sizes): (&[f32], &[usize]) = (&[], &[]);
    let _: Result<Buffer> = Buffer::from_slice::<T>(device, values);
    let _: Result<Buffer> = Buffer::from_f32(device, DType::Bf16, floats);
    let _: Result<Buffer> = Buffer::zeros(device, 1usize);
    let _: Result<Buffer> = Buffer::filled::<T>(device, 1usize, value);
    let _: Result<Buffer> = Buffer::adopt(device, handle, T::DTYPE, sizes, sizes);
    let _: usize = buffer.len();
    let _: bool = buffer.is_empty();
    let _: DType = buffer.dtype();
    let _: &Device = buffer.device();
    let _: [Result<Buffer>; 4] =
        [buffer.slice(..), buffer.slice(1usize..), buffer.slice(..=1usize), buffer.slice(0usize..1)];
    let _: (&Handle, usize) = buffer.handle();
    let _: Result<()> = buffer.fill::<T>(value);
    let _: Result<()> = buffer.write::<T>(values);
    let _: Result<Vec<T>> = buffer.read::<T>();
    let _: Result<()> = buffer.write_f32(floats);
    let _: Result<Vec<f32>> = buffer.read_f32();
    let _: Result<()> = buffer.sync();
}

fn operations(x: &Buffer, step: &Step, moments: &Moments<Buffer>) {
    let _: Step = Step::number(1u64).grad_scale(1f64).grad_scale_from(x).lr_from(x);
    let _: Step = Step::corrections(1f64, 1f64);
    let mut own: Moments<Buffer> = Moments::new(x.clone(), x.clone()).max_exp_avg_sq(x.clone());
    let Moments { exp_avg, exp_avg_sq, max_exp_avg_sq, .. } = &mut own;
    let _: (&mut Buffer, &mut Buffer, &mut Option<Buffer>) = (exp_avg, exp_avg_sq, max_exp_avg_sq);
    let _: Result<()> = cubestep::adamw(&ADAMW, step, x, x, moments);
    let _: Result<()> = cubestep::adam(&ADAM, step, x, x, moments);
    let _: Result<()> = cubestep::sumsq(x, x);
    let _: Result<()> = cubestep::norm(x, x);
    let _: Result<()> = cubestep::clip_factor(x, 1f64, x);
    let _: Result<()> = cubestep::divide(x, x, x);
    let _: Result<()> = cubestep::divide_backward(x, x, x, x, x);
}

fn host_helpers<T: Element>(device: &Device, step: &Step, x: &[f32], any: &[T], sums: Sumsq) {
    type Stepped = (Vec<f32>, Moments<Vec<f32>>);
    let (owned, borrowed): (Moments<Vec<f32>>, Moments<&[f32]>) =
        (Moments::zeros(1usize), Moments::new(x, x));
    let _: Result<Stepped> = cubestep::adamw_run(device, &ADAMW, step, x, x, &owned);
    let _: Result<Stepped> = cubestep::adamw_run(device, &ADAMW, step, x, x, &borrowed);
    let _: Result<Stepped> = cubestep::adam_run(device, &ADAM, step, x, x, &owned);
    let _: Result<Stepped> = cubestep::adam_run(device, &ADAM, step, x, x, &borrowed);
    let _: Result<Vec<T>> = cubestep::divide_run::<T>(device, any, any);
    let _: Result<(Vec<T>, Vec<T>)> = cubestep::divide_backward_run::<T>(device, any, any, any);
    let _: Result<Sumsq> = cubestep::sumsq_run::<T>(device, any, 1usize);
    let Sumsq { total, norm, blocks, .. } = sums;
    let _: (f32, f32, Vec<f32>) = (total, norm, blocks);
}

/// A parameter borrows its values and its group's name, and neither its own name nor a buffer.
fn parameters<'a>(name: &str, group: &'a str, values: &'a [f32], x: &Buffer) -> [Parameter<'a>; 4] {
    [
        Parameter::owned(name, values).dtype(DType::Bf16).group(group),
        Parameter::zeros(name, 1usize).range_of(0usize, 1usize),
        Parameter::adopted(name, x),
        Parameter::lent(name, 1usize),
    ]
}

fn setting_up<R: Rule>(device: &Device, optimizer: &mut Optimizer, rule: R, name: &str) {
    let _: Result<Optimizer> = Optimizer::new(device, rule.clone(), Options::new());
    let _: Result<()> = optimizer.add_group(name, rule.clone());
    let _: Result<()> = optimizer.set_group(name, rule);
    let _: Result<()> = optimizer.set_lr(name, 1f64);
    let _: Result<()> = optimizer.set_precision(name, PRECISION);
    let _: Result<()> = optimizer.set_grad_scale(1f64);
    let _: Result<()> = optimizer.add([Parameter::zeros(name, 1)]);
    let _: Result<()> = optimizer.add((0..2).map(|len| Parameter::zeros(name, len)));
    let _: Result<()> = optimizer.write(name, name, 0usize, &[0f32][..]);
    let _: Result<()> = optimizer.set_step_count(name, 1u32);
}

fn looking<R: Rule>(optimizer: &Optimizer, part: &Part, name: &str) {
    let _: Result<&R> = optimizer.group::<R>(name);
    let _: Result<Vec<String>> = optimizer.describe();
    let _: &Buffer = optimizer.loss_scale();
    let _: &[Part] = optimizer.parts();
    let _: Result<&Buffer> = optimizer.weights(name);
    let _: &Device = optimizer.device();
    let _: Result<()> = optimizer.sync();
    let _: Result<Vec<f32>> = optimizer.read(name, name, ..);
    let _: Result<Vec<f32>> = optimizer.read(name, name, 0usize..=1);
    let _: Result<u32> = optimizer.step_count(name);
    let _: Footprint = optimizer.footprint();
    let _: Result<Report> = optimizer.report();
    let _: Result<GradientSlab> = optimizer.gradient_slab();
    let _: (&str, Range<usize>, &Buffer) = (part.name(), part.range(), part.weights());
}

fn results(report: Report, footprint: Footprint, measurement: Measurement) {
    let Report { norm, clip_factor, skipped, loss_scale, tensor_norms, nonfinite, .. } = report;
    let _: (Option<f32>, f32, bool, f32) = (norm, clip_factor, skipped, loss_scale);
    let _: (BTreeMap<String, f32>, Vec<String>) = (tensor_norms, nonfinite);
    let Footprint { weights, master_weights, state, other, .. } = footprint;
    let _: [u64; 5] = [weights, master_weights, state, other, footprint.total()];
    let Measurement(sum) = measurement.merge(MEASUREMENT);
    let _: f64 = sum;
}

/// Each call that takes gradients takes all of these forms of them.
macro_rules! with_each_form {
    ($x:expr, |$grads:ident| $call:expr => $type:ty) => {{
        let x: &Buffer = $x;
        let (all, some): (Vec<Buffer>, Vec<Option<Buffer>>) = (vec![], vec![]);
        let _: $type = { let $grads = [x]; $call };
        let _: $type = { let $grads = [Some(x), None]; $call };
        let _: $type = { let $grads = &all; $call };
        let _: $type = { let $grads = &some; $call };
        let _: $type = { let $grads = all.iter().filter(|_| true); $call };
    }};
}

fn stepping(optimizer: &mut Optimizer, slab: &mut GradientSlab, recording: &Recording, x: &Buffer) {
    with_each_form!(x, |grads| optimizer.step(grads) => Result<()>);
    with_each_form!(x, |grads| optimizer.measure(grads) => Result<Measurement>);
    with_each_form!(x, |grads| optimizer.apply(grads, MEASUREMENT) => Result<()>);
    with_each_form!(x, |grads| optimizer.record(grads) => Result<Recording>);
    with_each_form!(x, |grads| slab.add(grads) => Result<()>);
    let _: Result<()> = optimizer.step_lent([Some((x, x)), None]);
    let _: Result<()> = optimizer.replay(recording);
    let _: bool = recording.is_graph();
}

/// A slab is zeroed through a shared reference, while its views are held.
fn micro_batches(optimizer: &mut Optimizer, slab: &GradientSlab) {
    let views: &[Buffer] = slab.views();
    let _: Result<()> = slab.zero();
    let _: Result<()> = optimizer.step(views);
}

fn checkpoints(saved: &Optimizer, loaded: &mut Optimizer, path: &Path, metadata: &Metadata) {
    let _: Result<()> = saved.save(path, metadata);
    let _: Result<()> = saved.save("file", &Default::default());
    let _: Result<()> = saved.check_load(path);
    let _: Result<()> = saved.check_load(String::new());
    let _: Result<Metadata> = loaded.load(path);
    let _: Result<Metadata> = loaded.load(Cow::Borrowed(path));
    let _: ShareSet = ShareSet::new("folder", 1u64, 1usize);
    let set: &ShareSet = &ShareSet::new(path, 1u64, 1usize);
    let _: Result<()> = saved.save_share(set, 0usize, metadata);
    let _: Result<()> = set.commit();
}

mod packed {
    use super::*;
    use cubestep::packed::{
        Attribute, Column, Input, Layout, MAX_COLUMNS, MAX_ROWS, PackedAdam, Part, Rows, Settings,
        packed_adam_run,
    };

    implement!([Clone + Debug + Send + Sync + 'static]:
        Attribute<'static>, Column, Input<'static>, Layout, Part, Rows<'static>, Settings);
    implement!([Copy]: Column, Input<'static>, Layout, Rows<'static>);
    implement!([Default + PartialEq]: Column, Settings);
    implement!([Eq]: Layout);
    implement!([Serialize + DeserializeOwned]: Column);

    const SIZES: [usize; 2] = [MAX_COLUMNS, MAX_ROWS];
    const EACH_LAYOUT: [Layout; 3] = [Layout::ColumnMajor, Layout::RowMajor, Layout::Pitched(4usize)];
    const COLUMN: Column = Column::new().lr(1f64).grad_clip(Some(1f64)).min(Some(0f64)).max(Some(1f64));

    fn settings(mut column: Column) -> Settings {
        let Column { lr, grad_clip, min, max, .. } = &mut column;
        let _: (&mut f64, [&mut Option<f64>; 3]) = (lr, [grad_clip, min, max]);
        Settings::new()
            .columns(0usize..1usize, column)
            .betas((0.9f64, 0.99f64))
            .eps(1e-8f64)
            .max_update(Some(1f64))
            .huge(Some(1f64))
            .bias_correction(true)
    }

    fn attributes<'a>(name: &str, values: &'a [f32], x: &Buffer) -> [Attribute<'a>; 2] {
        [
            Attribute::owned(name, 1usize, Layout::RowMajor, values),
            Attribute::adopted(name, 1usize, Layout::RowMajor, x).moments(x),
        ]
    }

    fn host_helper(device: &Device, settings: &Settings, x: &[f32], pairs: &[[f32; 2]], mask: &[u32]) {
        type Stepped = (Vec<f32>, Vec<[f32; 2]>);
        let input: Input = Input::column_major(1usize, x, x).moments(pairs).visible(mask);
        let _: Result<Stepped> = packed_adam_run(device, settings, 1u32, input);
        let input: Input = Input::row_major(1usize, x, x);
        let _: Result<Stepped> = cubestep::packed_adam_run(device, settings, 1u32, input);
    }

    fn looking(scene: &PackedAdam, part: &Part, name: &str, path: &Path, metadata: &Metadata) {
        let _: &cubestep::PackedAdam = scene;
        let _: usize = scene.rows();
        let _: u32 = scene.step_count();
        let _: &[Column] = scene.columns();
        let _: Result<Range<usize>> = scene.columns_of(name);
        let _: Option<&Part> = scene.parts().next();
        let _: Result<&Buffer> = scene.weights(name);
        let _: Result<&Buffer> = scene.moments(name);
        let _: Result<Vec<f32>> = scene.read(name, name);
        let _: Result<()> = scene.save(path, metadata);
        let _: Result<()> = scene.save("file", metadata);
        let _: (&str, Range<usize>, &Buffer) = (part.name(), part.rows(), part.weights());
    }

    fn changing(device: &Device, settings: &Settings, scene: &mut PackedAdam, name: &str, x: &Buffer) {
        let _: Result<PackedAdam> = PackedAdam::new(device, settings, 1usize, attributes(name, &[], x));
        let _: () = scene.set_step_count(1u32);
        let _: Result<()> = scene.set_columns(.., COLUMN);
        let _: Result<()> = scene.set_columns(0usize..1, COLUMN);
        let _: Result<()> = scene.set_lr(.., 1f64);
        let _: Result<()> = scene.set_lr(0usize..1, 1f64);
        let _: Result<()> = scene.reset_moments(..);
        let _: Result<()> = scene.reset_moments(0usize..1);
        let _: Result<()> = scene.write(name, name, &[0f32][..]);
        let _: Result<()> = scene.step([x], Some(x));
        let _: Result<()> = scene.step(&vec![x.clone()], None);
        let runs: &[Rows] = &[Rows::All, Rows::Keep(x), Rows::Spawn(x), Rows::Zeros(1usize)];
        let _: Result<()> = scene.densify(runs);
        let _: Result<Metadata> = scene.load(Path::new("file"));
        let _: Result<Metadata> = scene.load("file");
    }
}

mod own_rule {
    use cubestep::cubecl::{self, prelude::*};
    use cubestep::{Code, ErrorKind, Rule, Update};

    /// It has only the items that a rule must have.
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct Least {
        lr: f64,
    }

    impl Rule for Least {
        const NAME: &'static str = "least";
        type Update = Momentum;

        fn state(&self) -> &'static [&'static str] {
            &["velocity"]
        }

        fn lr_mut(&mut self) -> &mut f64 {
            &mut self.lr
        }

        fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
            Ok(vec![0.9])
        }
    }

    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct Coded(f64);

    impl Rule for Coded {
        const NAME: &'static str = "coded";
        type Update = Momentum;

        fn state(&self) -> &'static [&'static str] {
            &["velocity"]
        }

        fn codes(&self) -> Option<&'static [Code]> {
            Some(&[Code::Signed])
        }

        fn lr_mut(&mut self) -> &mut f64 {
            &mut self.0
        }

        fn coefficients(&self) -> Result<Vec<f64>, ErrorKind> {
            Ok(vec![0.9])
        }
    }

    struct Momentum;

    #[cube]
    impl Update for Momentum {
        fn apply<N: Size>(
            weights: Vector<f32, N>,
            grad: Vector<f32, N>,
            state: &mut Sequence<Vector<f32, N>>,
            lr: f32,
            k: &Sequence<f32>,
        ) -> Vector<f32, N> {
            let velocity = Vector::new(k[0]) * state[0] + grad;
            state[0] = velocity;
            weights - Vector::new(lr) * velocity
        }

        fn prepare(k: &mut Sequence<f32>, step: u32) {
            if step == 1 {
                k[0] = 0.0;
            }
        }
    }

    /// An update that is built on another one.
    struct Twice<U>(std::marker::PhantomData<U>);

    #[cube]
    impl<U: Update> Update for Twice<U> {
        fn apply<N: Size>(
            weights: Vector<f32, N>,
            grad: Vector<f32, N>,
            state: &mut Sequence<Vector<f32, N>>,
            lr: f32,
            k: &Sequence<f32>,
        ) -> Vector<f32, N> {
            U::apply::<N>(weights, grad, state, 2.0 * lr, k)
        }

        fn prepare(k: &mut Sequence<f32>, step: u32) {
            U::prepare(k, step);
        }
    }
}

mod own_kernel {
    use std::fmt::Debug;

    use cubestep::cubecl::client::Client;
    use cubestep::cubecl::{self, prelude::*};
    use cubestep::custom::{Input, Launch, Output, Sums, View};
    use cubestep::{Buffer, Device, Element, Result};

    implement!([Debug + Send + Sync + 'static]: Launch, View);
    implement!([Clone + for<'a> From<&'a Buffer>]: View);

    fn supertraits<T: Element>() {
        fn has<T: Numeric + CubeElement + LaunchArg<RuntimeArg = T>>() {}
        has::<T>();
    }

    #[cube(launch)]
    fn kernel<T: Numeric>(y: &mut Output<T>, total: &mut Sums<T>, x: &Input<T>, scalar: f32) {
        let index: usize = ABSOLUTE_POS;
        let inputs: usize = x.count();
        let outputs: usize = y.count();
        if index < inputs && index < outputs {
            let given: T = x.read(index);
            let old: T = y.read(index);
            y.write(index, old + given * T::cast_from(scalar));
            total.add(index, given);
        }
    }

    fn launching<T: Element>(device: &Device, buffer: &Buffer, name: &str, sizes: &[usize]) -> Result<()> {
        let view: Result<View> = View::new(buffer, sizes, sizes);
        let view: View = view?;
        let launch: Result<Launch> = Launch::new(device, "own", [1usize; 3], [1usize; 3]);
        let mut launch: Launch = launch?;
        let _: Result<_> = launch.input::<T>(name, view.clone(), 1usize);
        let _: Result<_> = launch.output::<T>(name, view.clone(), 1usize);
        let _: Result<_> = launch.sums::<T>(name, view, 1usize);
        let x = launch.input::<T>(name, buffer, 1usize)?;
        let y = launch.output::<T>(name, buffer, 1usize)?;
        let total = launch.sums::<T>(name, buffer, 1usize)?;
        launch.run(|client: &Client, cubes: CubeCount, units: CubeDim| {
            kernel::launch::<T>(client, cubes, units, y, total, x, 1f32)
        })
    }
}
