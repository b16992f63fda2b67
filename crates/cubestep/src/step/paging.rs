//! The launches of a pass over tiles. With arrays on the host, there is one for each [stretch](crate::plan::stretch).

use std::ops::Range;

use cubestep_kernels::tile::table::{StretchLaunch, TilesLaunch};

use crate::plan::batch::Batch;
use crate::plan::stretch::{TURNS, stretches};
use crate::runtime::launch::{Binding, Call, Launch, Page, Paging};
use crate::runtime::{Buffer, Window};
use crate::tensor::state::{Role, StateSpec};

/// All arrays of a slab that has some on the host.
#[derive(Clone, Copy)]
pub(crate) struct HostArrays<'a> {
    pub specs: &'a [StateSpec],
    pub arrays: &'a [Buffer],
    pub window: &'a Window,
}

/// The tiles of one launch, and where its windows begin.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    first: usize,
    pub count: usize,
    tiles_before: usize,
    state: usize,
    master: usize,
    average: usize,
}

impl Share {
    fn of(tiles: &Range<usize>, pass: &Range<usize>) -> Self {
        let tiles_before = tiles.start - pass.start;
        Self { first: tiles.start, count: tiles.len(), tiles_before, ..Self::default() }
    }

    pub fn tiles(self, call: &Call) -> TilesLaunch {
        TilesLaunch::new(self.first, call.jobs(self.count))
    }

    pub fn stretch(self) -> StretchLaunch {
        StretchLaunch::new(self.tiles_before, self.state, self.master, self.average)
    }
}

/// A pass over some `tiles` of a batch.
pub(super) struct Pass<'a, const N: usize> {
    pub batch: &'a Batch,
    pub tiles: Range<usize>,
    pub bindings: [Binding<'a>; N],
    pub host: Option<HostArrays<'a>>,
}

impl<'a, const N: usize> Pass<'a, N> {
    /// Appends a `launch` for each share of the pass, which `writes` the arrays of some roles.
    pub fn push(
        self,
        writes: impl Fn(Role) -> bool,
        launches: &mut Vec<Launch<'a>>,
        launch: impl Fn(Share, [Binding<'a>; N]) -> Launch<'a>,
    ) {
        let arrays = self.host.iter().flat_map(|host| host.specs.iter().zip(host.arrays));
        let is_paged = |array: &Buffer| {
            array.is_on_host() && self.bindings.iter().any(|binding| binding.binds(array))
        };
        let (specs, homes): (Vec<StateSpec>, Vec<&Buffer>) =
            arrays.filter(|(_, array)| is_paged(array)).unzip();
        let Some(HostArrays { window, .. }) = self.host.filter(|_| !homes.is_empty()) else {
            return launches.push(launch(Share::of(&self.tiles, &self.tiles), self.bindings));
        };
        for stretch in stretches(&self.batch.places, &self.tiles, &specs, window.size.buffer_bytes)
        {
            let turn = launches.len() % TURNS;
            let mut share = Share::of(&stretch.tiles, &self.tiles);
            let mut bindings = self.bindings.clone();
            let mut pages = Vec::new();
            for (array, (spec, &home)) in specs.iter().zip(&homes).enumerate() {
                let first = stretch.first_in_window(array);
                match spec.role {
                    Role::Master => share.master = first,
                    Role::Average => share.average = first,
                    Role::Rule | Role::Weights => share.state = first,
                }
                let buffer = window.buffer(turn, array);
                bindings.iter_mut().for_each(|binding| binding.replace(home, buffer));
                let size = home.dtype().size();
                let range = &stretch.ranges[array];
                let words = range.start * size / 4..(range.end * size).div_ceil(4);
                let before = first * size / 4;
                let place = buffer.view(words.start - before..words.end - before);
                pages.push(Page { home, words, place, is_written: writes(spec.role) });
            }
            launches.push(launch(share, bindings).paged(Paging {
                link: &*window.link,
                turn,
                pages,
            }));
        }
    }
}
