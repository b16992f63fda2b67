//! Your own kernels, on cubestep's buffers, with cubestep's checks.
//!
//! ```
//! use cubestep::cubecl::{self, prelude::*};
//! use cubestep::custom::{Input, Launch, Output};
//! use cubestep::{Buffer, Device};
//!
//! #[cube(launch)]
//! fn scale(y: &mut Output<f32>, x: &Input<f32>, factor: f32) {
//!     y.write(ABSOLUTE_POS, factor * x.read(ABSOLUTE_POS));
//! }
//!
//! fn main() -> cubestep::Result<()> {
//!     let device = Device::best()?;
//!     let (x, y) = (Buffer::from_slice(&device, &[1.0f32, 2.0])?, Buffer::zeros(&device, 2)?);
//!
//!     let mut launch = Launch::new(&device, "scale", [2, 1, 1], [1, 1, 1])?;
//!     let (y_arg, x_arg) = (launch.output("y", &y, 2)?, launch.input("x", &x, 2)?);
//!     launch.run(|client, cubes, units| scale::launch(client, cubes, units, y_arg, x_arg, 3.0))?;
//!     assert_eq!(y.read::<f32>()?, [3.0, 6.0]);
//!     Ok(())
//! }
//! ```
//!
//! A kernel that reaches memory only through [`Input`], [`Output`] and [`Sums`] cannot leave its buffers. You must
//! still avoid races between units, stay within the kernel's own arrays and shared memory, and make sure that loops
//! end. Binding a plain CubeCL buffer beside the checked arguments stays `unsafe`.

use cubecl::ir::features::AtomicUsage;
use cubecl::prelude::*;
pub use cubestep_kernels::custom::{Input, Output, Sums};
use cubestep_kernels::custom::{InputLaunch, OutputLaunch, PositionsLaunch, SumsLaunch};

use crate::check;
use crate::dtype::Element;
use crate::error::{Checked, ErrorKind, Result, named};
pub use crate::runtime::View;
use crate::runtime::capture::clear_failure;
use crate::runtime::{Buffer, Device, IN_BROWSER, caught, operand};

/// One launch of your kernel, whose shape and arguments are checked as they are given.
#[derive(Debug)]
pub struct Launch {
    device: Device,
    operation: &'static str,
    cubes: [u32; 3],
    units: [u32; 3],
    arguments: Vec<Argument>,
}

#[derive(Debug)]
struct Argument {
    name: String,
    buffer: Buffer,
    written: bool,
}

/// Kernels index with 32 bits unless they ask for more.
const MAX_INDEX: u64 = u32::MAX as u64;

impl Launch {
    /// A grid of `cubes`, each of `units`, along x, y and z. Errors will begin with `operation`.
    ///
    /// It refuses a grid or a cube that is empty, or too large for the device. On the CPU a unit is a thread, so a
    /// cube has at most one unit for each core.
    pub fn new(
        device: &Device,
        operation: &'static str,
        cubes: [usize; 3],
        units: [usize; 3],
    ) -> Result<Self> {
        named(operation, || {
            let hardware = &device.client().properties().hardware;
            let cubes = extents("cubes", cubes, hardware.max_cube_count.into(), MAX_INDEX)?;
            let units = extents(
                "units",
                units,
                hardware.max_cube_dim.into(),
                hardware.max_units_per_cube.into(),
            )?;
            check::at_most(
                "the number of units in the grid",
                product(cubes) * product(units),
                MAX_INDEX,
            )?;
            Ok(Self { device: device.clone(), operation, cubes, units, arguments: Vec::new() })
        })
    }

    /// The argument for an [`Input`], from a `&Buffer` or a [`View`] that must have `len` elements of `T`.
    pub fn input<T: Element>(
        &mut self,
        name: &str,
        view: impl Into<View>,
        len: usize,
    ) -> Result<InputLaunch<T>> {
        let (data, positions) =
            named(self.operation, || self.bind::<T>(name, view.into(), len, false))?;
        Ok(InputLaunch::new(data, positions))
    }

    /// The argument for an [`Output`]. It may not overlap itself or another argument.
    pub fn output<T: Element>(
        &mut self,
        name: &str,
        view: impl Into<View>,
        len: usize,
    ) -> Result<OutputLaunch<T>> {
        let (data, positions) =
            named(self.operation, || self.bind::<T>(name, view.into(), len, true))?;
        Ok(OutputLaunch::new(data, positions))
    }

    /// The argument for [`Sums`], which start from what the buffer holds. The device must have atomic
    /// addition for `T`.
    pub fn sums<T: Element>(
        &mut self,
        name: &str,
        view: impl Into<View>,
        len: usize,
    ) -> Result<SumsLaunch<T>> {
        let (data, positions) = named(self.operation, || {
            let usage =
                self.device.client().properties().atomic_type_usage(Type::atomic(T::cube_type()));
            if !usage.contains(AtomicUsage::Add) {
                return Err(ErrorKind::Unsupported {
                    feature: format!("atomic addition of {}", T::DTYPE),
                });
            }
            self.bind::<T>(name, view.into(), len, true)
        })?;
        Ok(SumsLaunch::new(data, positions))
    }

    fn bind<T: Element>(
        &mut self,
        name: &str,
        view: View,
        len: usize,
        written: bool,
    ) -> Checked<(BufferArg, PositionsLaunch)> {
        let buffer = view.buffer();
        operand::typed(name, buffer, &self.device, T::DTYPE)?;
        operand::computes::<T>(&self.device)?;
        check::length(name, view.len(), "the kernel's argument", len)?;
        check::at_most(
            format_args!("the last index of {name}"),
            buffer.end().max(len) as u64,
            MAX_INDEX,
        )?;
        let bindings = self.device.limits().max_bindings as u64;
        check::at_most("the number of buffers", self.arguments.len() as u64 + 1, bindings)?;
        let mut others = self.arguments.iter().filter(|other| written || other.written);
        let clash = others.find(|other| other.buffer.overlaps(buffer)).map(|other| &*other.name);
        if let Some(other) = clash.or((written && view.may_repeat()).then_some("itself")) {
            return Err(ErrorKind::Overlap { name: name.into(), other: other.into() });
        }
        let mut others =
            self.arguments.iter().filter(|other| IN_BROWSER && (written || other.written));
        if let Some(other) =
            others.find(|other| other.buffer.allocation().id() == buffer.allocation().id())
        {
            let feature = format!("a way to bind {name} and {} in one allocation", other.name);
            return Err(ErrorKind::Unsupported { feature });
        }

        self.arguments.push(Argument { name: name.into(), buffer: buffer.clone(), written });
        let (extents, strides): (Vec<_>, Vec<_>) = view.axes().iter().copied().unzip();
        let positions = PositionsLaunch::new(
            buffer.offset(),
            len,
            extents.into_iter().collect(),
            strides.into_iter().collect(),
        );
        // SAFETY: the kernel's types reach the allocation only at `positions`, which lie in the view.
        Ok((
            unsafe { BufferArg::from_raw_parts(buffer.handle().0.clone(), buffer.end()) },
            positions,
        ))
    }

    /// Calls `launch`, which launches one kernel with the client, the shape and this launch's arguments.
    /// It does not wait for the device.
    ///
    /// It is an error if an earlier kernel that should have written an argument failed, or if the kernel does not
    /// compile or launch. The outputs then hold what they held before.
    pub fn run(self, launch: impl FnOnce(&Client, CubeCount, CubeDim) + Send) -> Result<()> {
        let ([x, y, z], [across, down, deep]) = (self.cubes, self.units);
        let handles =
            || self.arguments.iter().map(|argument| argument.buffer.allocation().handle());
        named(self.operation, || {
            self.device.exclusive(|client| {
                client.check(handles())?;
                let outcome = caught(|| {
                    launch(client, CubeCount::Static(x, y, z), CubeDim::new_3d(across, down, deep));
                    Ok(client.check(handles())?)
                });
                // An input may share its allocation with an output.
                for argument in self.arguments.iter().filter(|_| outcome.is_err()) {
                    clear_failure(client, argument.buffer.handle().0.clone().binding());
                }
                outcome
            })
        })
    }
}

fn product(extents: [u32; 3]) -> u64 {
    extents.iter().fold(1, |product: u64, &extent| product.saturating_mul(extent.into()))
}

fn extents(what: &str, given: [usize; 3], limits: [u32; 3], most: u64) -> Checked<[u32; 3]> {
    for ((extent, limit), axis) in given.into_iter().zip(limits).zip(["x", "y", "z"]) {
        let name = format_args!("the number of {what} along {axis}");
        check::setting(name, extent as f64, extent > 0, "at least 1")?;
        check::at_most(name, extent as u64, limit.into())?;
    }
    let extents = given.map(|extent| extent as u32);
    check::at_most(format_args!("the number of {what}"), product(extents), most)?;
    Ok(extents)
}
