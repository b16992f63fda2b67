//! Work that a browser has refused.
//!
//! A browser raises its event for an error whenever it likes, even after a read has returned stale numbers. Only an
//! error scope is ordered with the work. So scopes are always open, and each wait closes them and opens new ones.

use std::sync::OnceLock;

use crate::error::{Checked, ErrorKind};

/// The first fault. The browser drops all the work that was submitted with a refused launch, so no later result can be
/// trusted.
static FAULT: OnceLock<String> = OnceLock::new();

/// Fails once a wait has found a fault.
pub(crate) fn check() -> Checked {
    FAULT.get().map_or(Ok(()), |fault| {
        Err(ErrorKind::Device { reason: format!("the browser refused some work: {fault}") })
    })
}

/// Fails if the browser has refused any of the work that has been submitted so far.
pub(crate) async fn settle() -> Checked {
    #[cfg(feature = "wgpu")]
    if let Some(verdict) = scopes::renew() {
        let _closed = verdict.recv().await;
    }
    check()
}

#[cfg(feature = "wgpu")]
pub(super) mod scopes {
    use std::cell::Cell;

    use cubecl::future::channel::{Receiver, bounded};
    use cubecl::future::spawn_detached;
    use cubecl::wgpu::wgpu::{Device, ErrorFilter, ErrorScopeGuard};

    /// A channel that closes when some scopes, and all earlier scopes, have had their faults recorded.
    type Verdict = Receiver<()>;

    /// A device, its open scopes, and the verdict on the scopes before them.
    type Open = (Device, [ErrorScopeGuard; 2], Option<Verdict>);

    thread_local!(static OPEN: Cell<Option<Open>> = const { Cell::new(None) });

    pub fn open(device: Device, earlier: Option<Verdict>) {
        let scopes = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| device.push_error_scope(filter));
        OPEN.set(Some((device, scopes, earlier)));
    }

    /// Replaces the open scopes, if there are any.
    pub(super) fn renew() -> Option<Verdict> {
        let (device, [outer, inner], earlier) = OPEN.take()?;
        let (faults, (done, verdict)) = ([inner, outer].map(ErrorScopeGuard::pop), bounded(1));
        open(device, Some(verdict.clone()));
        // A task of its own, since the caller's future may be dropped.
        spawn_detached(async move {
            if let Some(earlier) = earlier {
                let _closed = earlier.recv().await;
            }
            for fault in faults {
                if let Some(fault) = fault.await {
                    super::FAULT.get_or_init(|| fault.to_string());
                }
            }
            drop(done);
        });
        Some(verdict)
    }
}
