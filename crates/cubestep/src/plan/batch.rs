//! Plans a step over many tensors: which segments share a launch, and the table that describes them.
//!
//! A *batch* is the [segments](super::segment) of one launch.

use std::ops::Range;
use std::sync::Arc;

use cubecl::prelude::AddressType;
use cubestep_kernels::tile::address::ADDRESS_WORDS;
use cubestep_kernels::tile::table::{entry, field};
use cubestep_kernels::tile::walk::TILE;
use rustc_hash::{FxHashMap, FxHashSet};

use super::limits::{LaunchShape, Limits, Vectors, Work, address_for};
use super::lines::arrays_with_lines;
use super::rounds::{Matrices, Turn, WorkPlan};
use super::segment::{BatchKey, SegmentSpec, SurveySpec};
use super::slots::{Addressed, SlotList, Slots, slot_counts};
use super::span::Span;
use super::stretch::SegmentPlace;
use crate::check;
use crate::error::{Checked, ErrorKind};

/// The bindings of an update beside weights, state and gradients: the factors and the table.
const FIXED_BINDINGS: usize = 2;

/// The bindings that WebGPU promises. No launch needs more, unless its rule has many arrays.
const LEAST_BINDINGS: usize = 7;

/// The most arrays that leave an update one binding for weights and one for gradients.
pub(crate) fn most_arrays(limits: &Limits) -> usize {
    limits.max_bindings.saturating_sub(FIXED_BINDINGS + 2)
}

/// Checks that a step can bind `arrays` state arrays, with any master copy, average and scratch
/// memory among them.
pub(crate) fn check_bindings(arrays: usize, limits: &Limits) -> Checked {
    if limits.max_bindings < LEAST_BINDINGS {
        let feature =
            format!("room for {LEAST_BINDINGS} buffers in one kernel; use another backend");
        return Err(ErrorKind::Unsupported { feature });
    }
    check::at_most("the number of state arrays", arrays as u64, most_arrays(limits) as u64)
}

/// The segments of one launch.
#[derive(Debug)]
pub(crate) struct Batch {
    pub key: BatchKey,
    /// Its words of the table.
    pub tiles: Range<usize>,
    /// The words of its records. Records of segments with no elements may lie among them.
    pub records: Range<usize>,
    pub places: Vec<SegmentPlace>,
    pub weights: Slots,
    /// Empty if the gradients share the weights' slots.
    grads: Slots,
    elements: usize,
    /// The vectors that the segments' spans were planned for.
    vectors: Vectors,
}

impl Batch {
    pub fn grads(&self) -> &Slots {
        if self.key.shares_slots { &self.weights } else { &self.grads }
    }

    fn has_room(&self, segment: &SegmentSpec) -> bool {
        let weights = segment.weights.allocation;
        let grad = segment.grad.allocation;
        self.key == segment.key
            && match self.key.shares_slots {
                true => self.weights.has_room(&[weights, grad]),
                false => self.weights.has_room(&[weights]) && self.grads.has_room(&[grad]),
            }
    }

    /// Adds `segment`, whose tiles have the words `tiles`, and returns its record in the table.
    fn push(
        &mut self,
        segment: &SegmentSpec,
        span: &Span,
        tiles: Range<usize>,
        addressed: &mut Addressed,
    ) -> [usize; field::COUNT] {
        let mut record = [0; field::COUNT];
        record[field::START] = span.start;
        record[field::END] = span.end;
        record[field::ALIGNED] = span.aligned.into();
        record[field::FIRST_TILE] = tiles.start;
        record[field::END_TILE] = tiles.end;
        record[field::PART] = segment.index_in_slab;
        record[field::WEIGHTS_SLOT] = self.weights.take(segment.weights.allocation, addressed);
        record[field::WEIGHTS_ORIGIN] = span.origin(segment.weights.offset);
        let grads = if self.key.shares_slots { &mut self.weights } else { &mut self.grads };
        record[field::GRAD_SLOT] = grads.take(segment.grad.allocation, addressed);
        record[field::GRAD_ORIGIN] = span.origin(segment.grad.offset);
        record[field::STATE_ORIGIN] = segment.state.map_or(0, |offset| span.origin(offset));
        record[field::MASTER_ORIGIN] = segment.master.map_or(0, |offset| span.origin(offset));
        record[field::AVERAGE_ORIGIN] = segment.average.map_or(0, |offset| span.origin(offset));
        record[field::TILES_BEFORE] = segment.elements.start / TILE;
        record[field::KEY_LOW] = segment.noise_key as u32 as usize;
        record[field::KEY_HIGH] = (segment.noise_key >> 32) as usize;
        if let Some(SurveySpec { place, line_origins, .. }) = &segment.survey {
            record[field::ROWS] = place.rows;
            record[field::COLUMNS] = place.columns;
            record[field::SURVEY] = place.sums;
            record[field::LINES] = place.lines;
            [record[field::ROW_ORIGIN], record[field::COLUMN_ORIGIN]] = *line_origins;
            record[field::WORK_ORIGIN] = segment.work.map_or(0, |offset| span.origin(offset));
        }
        self.tiles.end = tiles.end;
        self.elements += segment.elements.len();
        self.places.push(SegmentPlace {
            tiles,
            positions: span.start..span.end,
            state: record[field::STATE_ORIGIN],
            master: record[field::MASTER_ORIGIN],
            average: record[field::AVERAGE_ORIGIN],
        });
        record
    }
}

/// The segments of one slab whose step counts advance in one launch, or else its idle segments.
#[derive(Debug)]
pub(crate) struct AdvanceBatch {
    pub slab: usize,
    /// Where its first entry and its first record begin in the table.
    pub first: usize,
    pub first_record: usize,
    pub count: usize,
    /// The batches that update the same segments, and the rounds that iterate them.
    pub batches: Range<usize>,
    pub rounds: Range<usize>,
}

/// The tensors that are in the work memory together.
#[derive(Debug)]
pub(crate) struct Round {
    pub matrices: Arc<Matrices>,
    pub turn: Turn,
    /// Where the first tensor's record begins in the table.
    pub first_record: usize,
    pub tensors: usize,
    pub batches: Range<usize>,
}

/// The launches of a step.
#[derive(Debug)]
pub(crate) struct Batches {
    pub list: Vec<Batch>,
    pub advances: Vec<AdvanceBatch>,
    pub idle: Vec<AdvanceBatch>,
    pub rounds: Vec<Round>,
    /// The tiles' words come first in the table, so they also index the partial sums.
    pub tiles: usize,
    /// The records follow the tiles' words. Idle segments come last among both.
    pub records: usize,
    /// The part of each segment that has a gradient, in the order of the records.
    pub parts: Vec<usize>,
    pub addressed: Addressed,
    pub address: AddressType,
    limits: Limits,
}

fn vectors_of(segment: &SegmentSpec, limits: &Limits) -> Vectors {
    limits.vectors(segment.key.formats.narrow() || segment.key.has_halves())
}

fn span_of(segment: &SegmentSpec, limits: &Limits) -> Span {
    let offsets = [segment.weights.offset, segment.grad.offset];
    let offsets = offsets
        .into_iter()
        .chain(segment.state)
        .chain(segment.master)
        .chain(segment.average)
        .chain(segment.work);
    Span::of_update(segment.elements.len(), offsets, vectors_of(segment, limits))
}

/// The number of slots for weights and for gradients in each batch of `alike`, which have one key. An argument with no
/// number goes by address.
fn slots_of(alike: &[SegmentSpec], limits: &Limits) -> [Option<usize>; 2] {
    let mut weights: FxHashSet<_> =
        alike.iter().map(|segment| segment.weights.allocation).collect();
    let mut grads: FxHashSet<_> = alike.iter().map(|segment| segment.grad.allocation).collect();
    if alike[0].key.shares_slots {
        weights.extend(grads.drain());
    }
    let allocations = [weights.len(), grads.len()];
    if limits.has_addresses {
        // A single allocation is cheaper to bind than to keep an address of.
        return allocations.map(|count| (count <= 1).then_some(count));
    }
    let arrays = arrays_with_lines(alike[0].arrays, alike[0].key.lines.unwrap_or_default());
    let room = limits.max_bindings - FIXED_BINDINGS - arrays;
    slot_counts(allocations, alike.len(), alike[0].parts_in_slab, room).map(Some)
}

/// The most words that a table has for one part, beside those of its tiles.
fn words_of_part(limits: &Limits) -> usize {
    field::COUNT + entry::COUNT + if limits.has_addresses { 2 * ADDRESS_WORDS } else { 0 }
}

/// The most tiles and the most further words that a table can have, for parts of these lengths.
pub(crate) fn largest_table(
    lengths: impl Iterator<Item = usize>,
    limits: &Limits,
) -> (usize, usize) {
    lengths
        .fold((0, 0), |(tiles, words), len| (tiles + len / TILE + 2, words + words_of_part(limits)))
}

/// What a step's table must describe if every part has a gradient.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TableSize {
    parts: u64,
    tiles: u64,
}

impl TableSize {
    /// Counts a part of `len` elements. Unless it `is_aligned`, it may begin anywhere in a vector.
    pub fn add(&mut self, len: usize, is_aligned: bool, limits: &Limits) {
        let shift = if is_aligned || len == 0 { 0 } else { limits.vectors(false).lanes - 1 };
        self.parts += 1;
        self.tiles += (len + shift).div_ceil(TILE) as u64;
    }

    /// The bytes of the table, and those of the tiles' partial sums.
    pub fn bytes(&self, limits: &Limits) -> [u64; 2] {
        // A buffer holds twice as many 16-bit elements as f32.
        let word_bytes = match address_for(2 * limits.capacity()) {
            AddressType::U32 => 4,
            AddressType::U64 => 8,
        };
        let words = self.tiles + self.parts * words_of_part(limits) as u64;
        [word_bytes * words, self.tiles * size_of::<[f32; 4]>() as u64]
    }

    /// Checks that the table fits one buffer, and that the tiles' partial sums fit another.
    pub fn check(&self, limits: &Limits) -> Checked {
        let [table, sums] = self.bytes(limits);
        let bytes = table.max(sums);
        let advice = "the table describes every tensor, and must fit one buffer. Join small \
                      tensors, or share the tensors among several optimizers";
        check::at_most("the size of a step's table in bytes", bytes, limits.max_buffer_bytes)
            .map_err(|error| error.advise(advice))
    }
}

/// Gives each of the sorted `segments` that is iterated its round, and its place in the work memory.
fn share_out_rounds(segments: &mut [SegmentSpec], work: &WorkPlan) {
    for alike in
        segments.chunk_by_mut(|a, b| (a.key.slab, a.key.round) == (b.key.slab, b.key.round))
    {
        let Some((id, _)) = alike[0].key.round else { continue };
        let matrices = work.matrices(id);
        let turn = matrices.turn(alike.len(), work.room);
        for (index, segment) in alike.iter_mut().enumerate() {
            segment.key.round = Some((id, index / turn.tensors));
            segment.work = Some(index % turn.tensors * matrices.tensor_stride(turn.matrices));
        }
    }
}

/// Links the records of the parts of each surveyed tensor. The first of `records` has the index `first`.
fn link_parts(records: &mut [usize], first: usize, segments: &[SegmentSpec]) {
    let surveyed = segments.iter().enumerate().filter(|(_, segment)| !segment.elements.is_empty());
    let surveyed = surveyed.filter_map(|(index, segment)| {
        Some((index, segment.part, &segment.survey.as_ref()?.parts))
    });
    let of_parts: FxHashMap<_, _> =
        surveyed.clone().map(|(index, part, _)| (part, first + index * field::COUNT)).collect();
    for (index, part, parts) in surveyed {
        let record_of =
            |part| of_parts.get(&part).filter(|_| parts.contains(&part)).copied().unwrap_or(0);
        records[index * field::COUNT + field::FIRST_PART] = record_of(parts.start);
        records[index * field::COUNT + field::NEXT_PART] = record_of(part + 1);
    }
}

impl Batches {
    /// The batches for `segments`, and the records and the entries of their table.
    pub fn plan(
        mut segments: Vec<SegmentSpec>,
        limits: &Limits,
        work: &WorkPlan,
    ) -> (Self, Vec<usize>) {
        segments.sort_by_key(|SegmentSpec { key, .. }| {
            let kernel = (key.lines, key.formats.grad as u8, key.ragged, key.shares_slots);
            (key.is_idle, key.slab, key.round, kernel)
        });
        share_out_rounds(&mut segments, work);
        let tiles = segments.iter().map(|segment| span_of(segment, limits).tiles()).sum();
        let with_gradients = segments.iter().filter(|segment| !segment.key.is_idle);
        let mut plan = Self {
            list: Vec::new(),
            advances: Vec::new(),
            idle: Vec::new(),
            rounds: Vec::new(),
            tiles,
            records: segments.len(),
            parts: with_gradients.map(|segment| segment.part).collect(),
            addressed: Addressed::from_word(tiles + (field::COUNT + entry::COUNT) * segments.len()),
            address: AddressType::U32,
            limits: *limits,
        };
        let mut words = Vec::new();
        let mut reach = 0;
        let mut next_entry = tiles + field::COUNT * segments.len();

        for of_slab in
            segments.chunk_by(|a, b| (a.key.is_idle, a.key.slab) == (b.key.is_idle, b.key.slab))
        {
            let first = next_entry;
            let first_record = tiles + words.len();
            let first_batch = plan.list.len();
            let first_round = plan.rounds.len();
            for of_round in of_slab.chunk_by(|a, b| a.key.round == b.key.round) {
                let first_batch = plan.list.len();
                let first_record = tiles + words.len();
                for alike in of_round.chunk_by(|a, b| a.key == b.key) {
                    reach = reach.max(plan.push_batches(alike, &mut words));
                }
                if let Some((id, _)) = of_round[0].key.round {
                    let matrices = work.matrices(id).clone();
                    let tensors = of_round.len();
                    let turn = matrices.turn(tensors, work.room);
                    let batches = first_batch..plan.list.len();
                    plan.rounds.push(Round { matrices, turn, first_record, tensors, batches });
                    // Padding can take a stack past the end of its tensors.
                    reach = reach.max(work.room.matrices / 2);
                }
                next_entry += entry::COUNT * of_round.len();
            }
            let batches = first_batch..plan.list.len();
            let rounds = first_round..plan.rounds.len();
            let slab = of_slab[0].key.slab;
            let count = of_slab.len();
            let list = if of_slab[0].key.is_idle { &mut plan.idle } else { &mut plan.advances };
            list.push(AdvanceBatch { slab, first, first_record, count, batches, rounds });
        }
        link_parts(&mut words, tiles, &segments);
        words.extend(segments.iter().flat_map(|segment| {
            [segment.index_in_slab, segment.group_offset, segment.carried.unwrap_or(0)]
        }));
        plan.address = address_for(reach.max(plan.addressed.end_word()));
        (plan, words)
    }

    /// Puts segments of one key in batches, appends their records to `words`, and returns how far their arrays reach.
    fn push_batches(&mut self, alike: &[SegmentSpec], words: &mut Vec<usize>) -> usize {
        let [weights, grads] = slots_of(alike, &self.limits);
        let slots =
            |count: Option<usize>| count.map(SlotList::new).map_or(Slots::Addressed, Slots::Bound);
        let mut reach = 0;
        for segment in alike {
            let span = span_of(segment, &self.limits);
            let next_tile = self.list.last().map_or(0, |last| last.tiles.end);
            let own = next_tile..next_tile + span.tiles();
            if own.is_empty() {
                words.extend([0; field::COUNT]);
                continue;
            }
            let record = self.tiles + words.len();
            let mut batch = self.list.pop_if(|batch| batch.has_room(segment)).unwrap_or(Batch {
                key: segment.key,
                tiles: own.clone(),
                records: record..record,
                places: Vec::new(),
                weights: slots(weights),
                grads: slots(grads),
                elements: 0,
                vectors: vectors_of(segment, &self.limits),
            });
            batch.records.end = record + field::COUNT;
            reach = reach.max(span.reach);
            if let Some(SurveySpec { line_origins: [rows, columns], .. }) = &segment.survey {
                // A tensor has no more rows, and no more columns, than elements.
                reach = reach.max(rows.max(columns) + segment.elements.len());
            }
            words.extend(batch.push(segment, &span, own, &mut self.addressed));
            self.list.push(batch);
        }
        reach
    }

    /// The tiles of the segments that have a gradient.
    pub fn measured_tiles(&self) -> usize {
        let first_idle = self.list.iter().find(|batch| batch.key.is_idle);
        first_idle.map_or(self.tiles, |batch| batch.tiles.start)
    }

    /// The shape of a launch with `each` jobs for each of `segments` segments.
    pub fn records_shape(&self, segments: usize, each: usize) -> LaunchShape {
        let vectors = self.limits.vectors(false);
        self.limits.shape(vectors, Work::Rows, segments * each, self.tiles, self.address)
    }

    /// The shape of a launch in which a team goes over the words or the partial sums of one segment's tiles.
    pub fn segments_shape(&self) -> LaunchShape {
        let vectors = self.limits.vectors(false);
        self.limits.shape(vectors, Work::Measure, self.records, self.tiles, self.address)
    }

    /// The shape of a launch that does `work` on `tiles` tiles of `batch`. Every such launch has the vectors that
    /// the table was planned for, whatever the types of the arrays that it reads.
    pub fn shape(&self, batch: &Batch, tiles: usize, work: Work) -> LaunchShape {
        self.limits.shape(batch.vectors, work, tiles, batch.elements, self.address)
    }

    /// The shape of a launch in which each team takes as many tiles as a panel has.
    pub fn panels_shape(&self, batch: &Batch) -> LaunchShape {
        let jobs = batch.tiles.len().div_ceil(cubestep_kernels::tile::lines::PANEL_TILES);
        self.limits.shape(batch.vectors, Work::Rows, jobs, batch.elements, self.address)
    }

    /// The shape of a launch in which each unit advances one segment.
    pub fn advance_shape(&self, batch: &AdvanceBatch) -> LaunchShape {
        let vectors = self.limits.vectors(false);
        let jobs = batch.count.div_ceil(self.limits.team(vectors, Work::Measure).units);
        self.limits.shape(vectors, Work::Measure, jobs, batch.count, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::plan::limits::tests::{CPU, METAL, with_bindings};
    use crate::plan::segment::Location;
    use crate::tensor::state::TensorFormat;

    fn plan(segments: Vec<SegmentSpec>, limits: &Limits) -> (Batches, Vec<usize>) {
        Batches::plan(segments, limits, &WorkPlan::default())
    }

    /// `count` tensors of `len` elements in one slab, each array in one allocation or in one for each tensor.
    fn model(count: usize, len: usize, weights_apart: bool, grads_apart: bool) -> Vec<SegmentSpec> {
        let location = |apart: bool, index: usize, first: usize| Location {
            allocation: first + if apart { index } else { 0 },
            offset: if apart { 0 } else { index * len },
            dtype: DType::F32,
        };
        let formats = TensorFormat::F32.with_grad(DType::F32);
        let segment = |index| SegmentSpec {
            part: index,
            index_in_slab: index,
            parts_in_slab: count,
            key: BatchKey {
                is_idle: false,
                slab: 0,
                formats,
                ragged: false,
                shares_slots: false,
                round: None,
                lines: None,
            },
            carried: None,
            work: None,
            survey: None,
            arrays: 2,
            state: Some(index * len),
            master: None,
            average: None,
            group_offset: 3,
            noise_key: 0,
            elements: 0..len,
            weights: location(weights_apart, index, 0),
            grad: location(grads_apart, index, count),
        };
        (0..count).map(segment).collect()
    }

    fn bindings(slots: &Slots) -> usize {
        match slots {
            Slots::Bound(list) => list.len(),
            Slots::Addressed => 0,
        }
    }

    #[test]
    fn with_addresses_any_number_of_allocations_take_one_launch() {
        let (batches, words) = plan(model(1000, 100, true, true), &CPU);
        assert_eq!(batches.list.len(), 1);
        let Addressed { first_word, allocations, .. } = &batches.addressed;
        assert_eq!(*first_word, batches.tiles + words.len());
        for (index, record) in words.chunks(field::COUNT).take(1000).enumerate() {
            let allocation = |slot: usize| allocations[(record[slot] - first_word) / ADDRESS_WORDS];
            assert_eq!(
                [field::WEIGHTS_SLOT, field::GRAD_SLOT].map(allocation),
                [index, 1000 + index]
            );
        }
    }

    #[test]
    fn no_launch_passes_the_limit_on_bindings() {
        for max_bindings in [7, 28, 272] {
            for (apart, shares_slots) in [(false, false), (true, false), (true, true)] {
                let mut segments = model(1000, 5000, apart, true);
                segments.iter_mut().for_each(|segment| segment.key.shares_slots = shares_slots);
                let (batches, _) = plan(segments, &with_bindings(max_bindings));
                let mut next = 0;
                for batch in &batches.list {
                    let slots = bindings(&batch.weights) + bindings(&batch.grads);
                    assert!(FIXED_BINDINGS + 2 + slots <= max_bindings);
                    assert_eq!(batch.tiles.start, next);
                    next = batch.tiles.end;
                }
                assert_eq!(next, 2000);
            }
        }
    }

    #[test]
    fn launches_are_few() {
        let launches =
            |grads_apart, limits| plan(model(448, 100, false, grads_apart), &limits).0.list.len();
        assert_eq!(launches(false, METAL), 1);
        assert_eq!(launches(true, METAL), 28);
        assert_eq!(launches(true, with_bindings(272)), 2);
    }

    #[test]
    fn a_batch_is_measured_in_the_vectors_that_it_is_updated_in() {
        let mut segments = model(1, 100, false, false);
        segments[0].key.formats.weights = DType::Bf16.format();
        let (batches, _) = plan(segments, &CPU);
        let lanes = [Work::MeasureMany, Work::UpdateMany]
            .map(|work| batches.shape(&batches.list[0], 1, work).lanes);
        assert_eq!(lanes, [4, 4]);
    }

    #[test]
    fn a_slab_past_two_to_the_32_takes_wide_indices() {
        let (batches, table) = plan(model(3, 1 << 31, false, true), &METAL);
        assert_eq!((batches.address, batches.tiles), (AddressType::U64, (3 << 31) / TILE));
        assert_eq!(table[2 * field::COUNT + field::STATE_ORIGIN], 1 << 32);
    }
}
