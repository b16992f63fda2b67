//! What a launch needs moved between the host and a window on the device.

use std::ops::Range;

use crate::error::Checked;
use crate::runtime::buffer::Buffer;

/// Some words of an array on the host, and their place in the window.
pub(crate) struct Page<'a> {
    /// The whole array.
    pub home: &'a Buffer,
    pub words: Range<usize>,
    /// The words of a buffer of the window, as many as `words`.
    pub place: Buffer,
    /// Whether the launch changes the words, so that they must go home again.
    pub is_written: bool,
}

pub(crate) struct Paging<'a> {
    pub link: &'a dyn Link,
    /// The turn of the window that the pages are in.
    pub turn: usize,
    pub pages: Vec<Page<'a>>,
}

/// The way between the host and a window.
pub(crate) trait Link: Send + Sync {
    /// Brings `pages` to the window, lets `launch` queue its work, and sends those that are written home.
    fn carry(&self, turn: usize, pages: &[Page], launch: &(dyn Fn() -> Checked + Sync)) -> Checked;

    /// Makes the device's later work follow all copies.
    fn finish(&self) -> Checked;
}
