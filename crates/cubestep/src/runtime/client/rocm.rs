//! Why one of AMD's cards does not open.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::path::PathBuf;

use cubecl::ir::amd::GfxArch;
use cubecl_hip_sys::{HIP_SUCCESS, hipGetDevicePropertiesR0600};
use libloading::{Library, library_filename};

/// Why CubeCL could not use card `number`, if it would only report no card, or panic.
pub(super) fn obstacle(number: usize) -> Option<String> {
    if !cubecl_hip_sys::is_available() {
        return ["amdhip64", "hiprtc"].into_iter().find_map(why_not_loaded);
    }
    let mut properties = MaybeUninit::uninit();
    // SAFETY: on success the call has filled the properties, whose names end with a zero.
    let (name, architecture) = unsafe {
        if hipGetDevicePropertiesR0600(properties.as_mut_ptr(), number as i32) != HIP_SUCCESS {
            return None;
        }
        let properties = properties.assume_init_ref();
        let text = |field: &[_]| CStr::from_ptr(field.as_ptr()).to_string_lossy().into_owned();
        (text(&properties.name), GfxArch::parse(&text(&properties.gcnArchName)))
    };
    architecture.plane_dim().is_none().then(|| {
        format!(
            "CubeCL has no support for {}, the architecture of the card {name:?}; try the \
             backend vulkan",
            architecture.name()
        )
    })
}

/// Seeks one of HIP's libraries where CubeCL does.
fn why_not_loaded(library: &str) -> Option<String> {
    let file = library_filename(library).to_string_lossy().into_owned();
    let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os);
    let folders: Vec<_> =
        roots.map(PathBuf::from).flat_map(|root| [root.join("lib"), root]).collect();

    // The empty folder stands for the system's own search.
    let mut failure = String::new();
    for folder in folders.iter().chain([&PathBuf::new()]) {
        for version in ["", ".1", ".0"] {
            let path = folder.join(format!("{file}{version}"));
            // SAFETY: CubeCL has tried to load the same library already.
            let Err(error) = (unsafe { Library::new(&path) }) else { return None };
            // A file that exists has a reason that says more than "no such file".
            if failure.is_empty() || path.exists() {
                failure = error.to_string();
            }
        }
    }
    let places: String = folders.iter().map(|folder| format!("{}, ", folder.display())).collect();
    Some(format!(
        "{file} did not load ({failure}). It was sought in {places}the system's library path. Set \
         ROCM_PATH to the folder of ROCm, such as /opt/rocm"
    ))
}
