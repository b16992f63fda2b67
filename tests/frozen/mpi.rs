//! Uses every public item of `cubestep-mpi` 0.1.0, as a user's program would. It is compiled and never run.
//!
//! Never edit this file. If it stops compiling, a change has broken users' programs.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;

use cubestep_mpi::cubestep::{self, Buffer, Device, ErrorKind, Options, Precision, Report, Rule};
use cubestep_mpi::mpi::environment::Universe;
use cubestep_mpi::mpi::traits::Communicator;
use cubestep_mpi::{Config, Error, Optimizer, Tensor, mpi};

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

// Whether an `Optimizer` is `Send` depends on the handles of the MPI that it is built with.
implement!([Debug + 'static]: Config, Error, Optimizer, Tensor);
implement!([Send]: Config);
implement!([Clone + Send + Sync]: Tensor);
implement!([std::error::Error + Send + Sync + From<cubestep::Error> + From<ErrorKind>]: Error);

fn each_error(error: cubestep::Error, kind: ErrorKind, text: fn() -> String) -> [Error; 4] {
    [
        Error::Local(error),
        Error::Argument(kind),
        Error::Peer { rank: 1usize, message: text() },
        Error::Disagreement { rank: 1usize, difference: text() },
    ]
}

fn config<R: Rule>(rule: R, name: &str, options: Options, precision: Precision) -> Config {
    Config::new(rule.clone())
        .options(options)
        .group(name, rule)
        .precision(name, precision)
        .bucket_len(1usize)
}

fn setting_up<C: Communicator>(config: fn() -> Config, world: &C, device: &Device, name: &str, x: &Buffer) {
    let tensor: Tensor = Tensor::new(name, x).group(name);
    let _: Result<Optimizer, Error> = config().init(world, device, [tensor.clone()]);
    let universe: Universe = mpi::initialize().unwrap();
    let _: Result<Optimizer, Error> = config().init(&universe.world(), device, std::iter::once(tensor));
}

fn changing<R: Rule>(optimizer: &mut Optimizer, rule: R, name: &str, x: &Buffer, path: &Path) {
    let (all, some): (Vec<Buffer>, Vec<Option<Buffer>>) = (vec![], vec![]);
    let _: Result<Report, Error> = optimizer.step([x]);
    let _: Result<Report, Error> = optimizer.step([Some(x), None]);
    let _: Result<Report, Error> = optimizer.step(&all);
    let _: Result<Report, Error> = optimizer.step(&some);
    let _: Result<Metadata, Error> = optimizer.load(path);
    let _: Result<Metadata, Error> = optimizer.load("folder");
    let _: Result<(), Error> = optimizer.set_lr(name, 1f64);
    let _: Result<(), Error> = optimizer.set_group(name, rule);
    let _: Result<(), Error> = optimizer.set_grad_scale(1f64);
}

fn looking(optimizer: &Optimizer, path: &Path, metadata: &Metadata) {
    let _: Result<(), Error> = optimizer.save(path, metadata);
    let _: Result<(), Error> = optimizer.save("folder", &Default::default());
    let _: &cubestep::Optimizer = optimizer.local();
}
