//! Matches a checkpoint with an optimizer, checks all of it, and only then copies its arrays.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::arrays::Arrays;
use super::format::{ClockRecord, GroupRecord, corrupt, key};
use super::open::{Checkpoint, FileEntry};
use super::options::{LoadOptions, Loaded};
use crate::check;
use crate::error::{Checked, ErrorKind};
use crate::plan::span::{overlap, pieces};
use crate::runtime::Device;
use crate::tensor::remainders::untied;
use crate::tensor::state::{AVERAGE, Extent, MASTER, Role, Storage, WEIGHTS};
use crate::tensor::values::Values;
use crate::tensor::{Holder, TensorSchema};

/// Some numbers of one entry, and the array that they go to.
struct Transfer {
    from: FileEntry,
    tensor: usize,
    array: usize,
    range: Range<usize>,
    /// The rows of the entry, if it is a whole matrix that the array takes transposed.
    transposed_rows: Option<usize>,
    /// Whether the entry's master was split, if it is a master of the caller's weights and ours is of the other kind.
    was_split: Option<bool>,
}

/// The shape that the checkpoint must have for a tensor that is loaded transposed.
fn transposed_shape(ours: &TensorSchema, options: &LoadOptions) -> Checked<Option<[usize; 2]>> {
    match (options.transposes(&ours.name), ours.shape.as_deref()) {
        (false, _) => Ok(None),
        (true, Some(&[rows, columns])) => Ok(Some([columns, rows])),
        (true, _) => Err(not_transposable(ours, "a tensor that lacks a shape of two axes")),
    }
}

fn not_transposable(tensor: &TensorSchema, reason: &str) -> ErrorKind {
    ErrorKind::Combination {
        first: format!("transposing {:?}", tensor.name),
        second: reason.into(),
    }
}

fn transposed(values: &Values, rows: usize) -> Vec<f32> {
    let (values, columns) = (values.to_f32(), values.len / rows);
    (0..values.len()).map(|index| values[index % rows * columns + index / rows]).collect()
}

/// The error for an entry, which `name` describes, whose `array` the optimizer has no place for.
fn unexpected_entry(name: String, array: &str) -> ErrorKind {
    let advice = match array {
        WEIGHTS => {
            "the file holds the weights, but here your program or framework holds them. Load them \
             into the model yourself, and restore with `LoadOptions::keep_weights`, and \
             with `take_averages` if the run kept an average. PyTorch's state converts without weights under `--adopted`"
        }
        AVERAGE => {
            "the saved run kept an average of these weights, and this optimizer keeps none. Give \
             it an average too, or drop the file's with `LoadOptions::allow_extra`"
        }
        _ => "the saved rule has state that this one lacks. Give the rule the saved run's settings",
    };
    ErrorKind::Unexpected { name }.advise(advice)
}

/// The error for an entry, which `name` describes, whose `array` the optimizer needs.
fn missing_entry(name: String, array: &str) -> ErrorKind {
    let advice = match array {
        WEIGHTS => {
            "this optimizer owns the weights, but the one that was saved did not. Give it the \
             weights yourself, and restore with `LoadOptions::keep_weights`"
        }
        _ => "this rule has state that the saved one lacks. Give the rule the saved run's settings",
    };
    ErrorKind::Missing { name }.advise(advice)
}

/// A load that is known to fit.
#[derive(Default)]
pub(crate) struct LoadPlan {
    /// The step count of each tensor that the checkpoint has.
    pub steps: Vec<Option<u32>>,
    /// The master copies and the averages that must start again from their weights, by tensor and array.
    pub restarts: Vec<(usize, usize)>,
    /// The clock of each average that is loaded or starts again, by tensor.
    pub clocks: Vec<(usize, ClockRecord)>,
    pub loaded: Loaded,
    /// Every array that the load writes or restarts, by tensor and array.
    pub(super) replaced: Vec<(usize, usize)>,
    transfers: Vec<Transfer>,
}

impl Checkpoint<'_> {
    /// The settings that each of `groups`, given by name and rule, takes from the checkpoint, if it takes any. A
    /// group with no tensors may be absent from the checkpoint or from the optimizer. Its rule may differ between
    /// the two, unless it is the optimizer's only group.
    pub(crate) fn settings_for(
        &self,
        groups: &[(&str, &str)],
        tensors: &[TensorSchema],
        options: &LoadOptions,
    ) -> Checked<Vec<Option<&GroupRecord>>> {
        let describe = |name: &str| format!("the file's group {name:?}");
        let mut records = HashMap::new();
        for record in &self.group_records {
            if records.insert(&*record.name, record).is_some() {
                return Err(ErrorKind::Duplicate { name: describe(&record.name) });
            }
        }
        if options.keep_settings {
            return Ok(vec![None; groups.len()]);
        }
        let ours_in_use = tensors.iter().map(|tensor| &*tensor.group);
        let ours_in_use: HashSet<_> =
            ours_in_use.filter(|group| !options.variants.contains(*group)).collect();
        let theirs_in_use: HashSet<_> =
            self.tensors().iter().map(|tensor| &*tensor.group).collect();
        let settings = groups.iter().map(|&(name, rule)| match records.remove(name) {
            Some(record) if record.rule == rule => Ok(Some(record)),
            Some(record)
                if ours_in_use.contains(name)
                    || theirs_in_use.contains(name)
                    || groups.len() == 1 =>
            {
                check::same(format_args!("the file's rule for group {name:?}"), &*record.rule, rule)
                    .map(|()| None)
            }
            None if ours_in_use.contains(name) && !options.allow_missing => {
                Err(ErrorKind::Missing { name: describe(name) }.advise(
                    "the program has this group and the file does not. To keep the program's \
                     groups, restore with `LoadOptions::keep_settings`. If the group's tensors \
                     are new too, add `LoadOptions::allow_missing`",
                ))
            }
            _ => Ok(None),
        });
        let settings = settings.collect::<Checked<_>>()?;
        match records
            .keys()
            .filter(|name| theirs_in_use.contains(*name) && !options.allow_extra)
            .min()
        {
            Some(name) => Err(ErrorKind::Unexpected { name: describe(name) }.advise(
                "the file has this group and the program does not. To keep the program's groups, \
                 restore with `LoadOptions::keep_settings`. If the program lacks the group's \
                 tensors too, add `LoadOptions::allow_extra`",
            )),
            None => Ok(settings),
        }
    }

    pub(crate) fn bad_settings(&self, group: &str, error: &serde_json::Error) -> ErrorKind {
        corrupt(self.path(), format!("the settings of group {group:?}: {error}"))
    }

    /// Whether the master copy of tensor number `tensor` belongs to lent weights. Such a copy may be older than the
    /// weights, or never have been filled.
    fn has_doubtful_master(&self, tensor: usize) -> bool {
        self.contents[tensor].holder == Some(Holder::Lent)
    }

    /// The master copy of tensor number `tensor` that has the same file and the same range as the entry `weights`.
    fn master_beside(&self, tensor: usize, weights: &FileEntry) -> Option<FileEntry> {
        let masters = self.contents[tensor].arrays.get(MASTER)?;
        let found = masters.binary_search_by_key(&weights.file, |master| master.file).ok()?;
        Some(masters[found].clone()).filter(|master| master.entry.range == weights.entry.range)
    }

    /// Whether the checkpoint has a master copy for tensor number `tensor`. The first release wrote zeros for
    /// lent weights that had never had a gradient, and did not mark them.
    fn has_master(&mut self, tensor: usize) -> Checked<bool> {
        let Some(entries) = self.contents[tensor].arrays.get(MASTER).cloned() else {
            return Ok(false);
        };
        if self.contents[tensor].holder.is_some() {
            return Ok(true);
        }
        for FileEntry { file, entry } in entries {
            for piece in pieces(entry.range.len(), 1 << 16) {
                let range = entry.range.start + piece.start..entry.range.start + piece.end;
                if self
                    .with_file(file, |file| file.read(&entry, range))?
                    .bytes
                    .iter()
                    .any(|&byte| byte != 0)
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

impl LoadPlan {
    /// Plans the load of `tensors`, whose `groups` are given by name and rule. It verifies each file that the
    /// load will read, so only an I/O error, a change to a file or a failure of the device can stop
    /// [`copy`](Self::copy).
    pub fn new(
        checkpoint: &mut Checkpoint,
        groups: &[(&str, &str)],
        tensors: &[TensorSchema],
        options: &LoadOptions,
    ) -> Checked<Self> {
        let mut plan = Self::default();
        let matches = plan.match_tensors(checkpoint, groups, tensors, options)?;
        for (index, (ours, theirs)) in tensors.iter().zip(matches).enumerate() {
            plan.steps.push(theirs.map(|theirs| checkpoint.tensors()[theirs].step));
            if let Some(theirs) = theirs {
                plan.match_arrays(checkpoint, (index, ours), theirs, options)?;
            }
        }
        plan.replaced.extend(&plan.restarts);
        plan.transfers.sort_by_key(|transfer| {
            let storage = tensors[transfer.tensor].specs[transfer.array].storage;
            (transfer.from.file, storage.is_coded_after_others())
        });
        // The first file is always read, since the metadata and most step counts come from it.
        let files: BTreeSet<_> =
            plan.transfers.iter().map(|transfer| transfer.from.file).chain([0]).collect();
        checkpoint.verify_files(files)?;
        plan.loaded.metadata = checkpoint.metadata().clone();
        Ok(plan)
    }

    /// The checkpoint's index for each of `tensors`.
    fn match_tensors(
        &mut self,
        checkpoint: &Checkpoint,
        groups: &[(&str, &str)],
        tensors: &[TensorSchema],
        options: &LoadOptions,
    ) -> Checked<Vec<Option<usize>>> {
        let describe = |name: &str| format!("the file's tensor {name:?}");
        let mut indices = HashMap::new();
        for (index, tensor) in checkpoint.tensors().iter().enumerate() {
            if indices.insert(options.renamed(&tensor.name), index).is_some() {
                let name = format!("after renaming, {}", describe(&options.renamed(&tensor.name)));
                return Err(ErrorKind::Duplicate { name });
            }
        }
        let matches: Vec<_> = tensors.iter().map(|tensor| indices.remove(&*tensor.name)).collect();
        let missing = tensors.iter().zip(&matches).filter(|(_, found)| found.is_none());
        self.loaded.missing = missing.map(|(tensor, _)| tensor.name.to_string()).collect();
        let extra: BTreeSet<_> = indices.into_values().collect();
        let extra = extra.into_iter().map(|index| checkpoint.tensors()[index].name.clone());
        self.loaded.extra = extra.filter(|name| !options.ignores(name)).collect();
        if let Some(name) = self.loaded.missing.first().filter(|_| !options.allow_missing) {
            let renaming = match self.loaded.extra.first() {
                Some(other) => format!(
                    ". If the file has it under another name, such as {other:?}, add \
                     `LoadOptions::rename`"
                ),
                None => String::new(),
            };
            return Err(ErrorKind::Missing { name: describe(name) }.advise(format!(
                "the program has this tensor and the file does not. To load the other tensors, \
                 restore with `LoadOptions::allow_missing`{renaming}"
            )));
        }
        if let Some(name) = self.loaded.extra.first().filter(|_| !options.allow_extra) {
            return Err(ErrorKind::Unexpected { name: describe(name) }.advise(
                "the file has this tensor and the program does not. To pass over it, restore with \
                 `LoadOptions::allow_extra`",
            ));
        }

        let our_rules: HashMap<_, _> = groups.iter().copied().collect();
        let their_rules: HashMap<_, _> =
            checkpoint.groups().iter().map(|group| (&*group.name, &*group.rule)).collect();
        for (ours, index) in
            tensors.iter().zip(&matches).filter_map(|(ours, index)| Some((ours, (*index)?)))
        {
            let theirs = &checkpoint.tensors()[index];
            let name = format_args!("the file's tensor {:?}", theirs.name);
            check::length(name, theirs.len, "the optimizer's", ours.total)?;
            let transposed = transposed_shape(ours, options)?;
            let shape = transposed.as_ref().map(|shape| &shape[..]).or(ours.shape.as_deref());
            if let (Some(theirs), Some(ours)) = (&theirs.shape, shape) {
                check::same(format_args!("the shape of {name}"), &**theirs, ours)?;
            }
            if !options.keep_settings && !options.variants.contains(&ours.group) {
                let advice =
                    "to keep the program's groups, restore with `LoadOptions::keep_settings`";
                check::same(format_args!("the group of {name}"), &*theirs.group, &ours.group)
                    .map_err(|error| error.advise(advice))?;
            }
            if let Some(layout) = theirs.layout.as_ref().filter(|_| !options.keep_settings)
                && ours.layout != *layout
            {
                return Err(ErrorKind::Misuse {
                    cause: format!("{name} was trained{layout}, and is now{}", if ours.layout == Default::default() { " one matrix".into() } else { ours.layout.to_string() }),
                    remedy: "call `stacks`, `filters` and `blocks` as before, or restore with `LoadOptions::keep_settings`".into(),
                });
            }
            let rule = check::present(
                format_args!("the file's group {:?}", theirs.group),
                their_rules.get(&*theirs.group),
            )?;
            check::same(format_args!("the rule of {name}"), rule, &our_rules[&*ours.group])?;
        }
        Ok(matches)
    }

    /// Decides which entry each array of a tensor takes. `theirs` is the tensor's index in the checkpoint.
    fn match_arrays(
        &mut self,
        checkpoint: &mut Checkpoint,
        (index, ours): (usize, &TensorSchema),
        theirs: usize,
        options: &LoadOptions,
    ) -> Checked {
        let wants_master = !options.keep_weights && ours.holder != Holder::Owned;
        let has_master = wants_master && checkpoint.has_master(theirs)?;
        let info = &checkpoint.tensors()[theirs];
        let owned = ours.holder == Holder::Owned;
        let describe = |array: &str| format!("the file's entry {:?}", key(&info.name, array));
        let has = |array: &str| info.arrays.iter().any(|name| name == array);
        let replaces_weights =
            has_master && ours.holder == Holder::Adopted && !checkpoint.has_doubtful_master(theirs);
        let transposed_rows = transposed_shape(ours, options)?.map(|[rows, _]| rows);
        let was_split = checkpoint.contents[theirs].has_split_master;
        // Only bf16 weights have a tie to keep.
        let is_bf16 = ours
            .array_with(Role::Weights)
            .is_some_and(|array| ours.specs[array].storage == Storage::Bf16);
        let was_split = (is_bf16 && was_split != ours.has_split_master()).then_some(was_split);

        for (array, spec) in ours.specs.iter().enumerate() {
            let range = ours.range_of(spec);
            // The rows of a transposed matrix are the checkpoint's columns.
            let extent = transposed_rows.map_or(spec.extent, |_| spec.extent.transposed());
            let transposed_rows = transposed_rows.filter(|_| extent == Extent::Element);
            let source = match spec.role {
                Role::Rule if !matches!(extent, Extent::Row | Extent::Column) => spec.name,
                Role::Rule if extent == spec.extent => spec.name,
                Role::Rule => match ours.specs.iter().find(|other| other.extent == extent) {
                    Some(other) => other.name,
                    None => {
                        return Err(not_transposable(ours, "a rule that has state only for rows"));
                    }
                },
                // The file's average is that of the file's weights.
                Role::Average if has(AVERAGE) && !options.drops_averages() => {
                    // A file with no clock has an average that owes nothing.
                    let unclocked = ClockRecord { steps: info.step, ..ClockRecord::default() };
                    self.clocks
                        .push((index, checkpoint.contents[theirs].clock.unwrap_or(unclocked)));
                    AVERAGE
                }
                Role::Average => {
                    self.clocks.push((index, ClockRecord::default()));
                    self.restarts.push((index, array));
                    continue;
                }
                _ if options.keep_weights => continue,
                Role::Weights if owned => WEIGHTS,
                Role::Weights if replaces_weights => MASTER,
                Role::Weights => continue,
                // Writing the weights writes their master copy too.
                Role::Master if owned || replaces_weights => continue,
                // A step uses a master copy only where the weights are its nearest numbers.
                Role::Master if has_master => MASTER,
                Role::Master => {
                    self.restarts.push((index, array));
                    continue;
                }
            };
            if !has(source) {
                return Err(missing_entry(describe(source), source));
            }
            self.replaced.push((index, array));
            if let (Role::Weights, Some(master)) = (spec.role, ours.array_with(Role::Master)) {
                self.replaced.push((index, master));
            }
            for mut from in checkpoint.entries_over(theirs, source, &range)? {
                // A compact file has owned weights twice, and the master copy is the more exact.
                if source == WEIGHTS {
                    from = checkpoint.master_beside(theirs, &from).unwrap_or(from);
                }
                check::same(
                    format_args!("the extent of {}", describe(source)),
                    from.entry.extent,
                    extent,
                )?;
                if spec.role != Role::Rule && matches!(from.entry.storage, Storage::Block8(_)) {
                    return Err(ErrorKind::Unexpected {
                        name: format!("8 bits for {}", describe(source)),
                    });
                }
                let range = overlap(&from.entry.range, &range);
                if transposed_rows.is_some() && range.len() != ours.total {
                    return Err(not_transposable(ours, "a shard or a set of shares"));
                }
                self.transfers.push(Transfer {
                    from,
                    tensor: index,
                    array,
                    range,
                    transposed_rows,
                    was_split: was_split.filter(|_| source == MASTER),
                });
            }
        }
        if has(AVERAGE) && (options.drops_averages() || ours.array_with(Role::Average).is_none()) {
            self.loaded.dropped_averages.push(ours.name.to_string());
        }
        let is_expected = |array: &str| match array {
            MASTER => true,
            WEIGHTS => owned || options.keep_weights,
            AVERAGE if options.allow_extra_averages => true,
            _ => ours.specs.iter().any(|spec| spec.name == array),
        };
        match info.arrays.iter().find(|array| !is_expected(array)) {
            Some(array) => Err(unexpected_entry(describe(array), array)),
            None => Ok(()),
        }
    }

    /// Checks that each transfer begins at a multiple of its tensor's `granule`, and is not from an 8-bit entry.
    /// Only a file that cubestep did not write can fail this check.
    pub fn check_granules(
        &self,
        checkpoint: &Checkpoint,
        tensors: &[TensorSchema],
        granule: impl Fn(usize) -> usize,
    ) -> Checked {
        for Transfer { from, tensor, range, .. } in &self.transfers {
            let is_cut_within = !range.start.is_multiple_of(granule(*tensor))
                || matches!(from.entry.storage, Storage::Block8(_));
            if is_cut_within {
                return Err(corrupt(
                    checkpoint.path(),
                    format!("{:?} is not stored in whole rows", tensors[*tensor].name),
                ));
            }
        }
        Ok(())
    }

    pub async fn copy(
        &self,
        checkpoint: &mut Checkpoint<'_>,
        arrays: &impl Arrays,
        device: &Device,
    ) -> Checked {
        /// Copies wait on the host until the device takes them, so the load waits for the device after this many
        /// bytes.
        const BYTES_IN_FLIGHT: usize = 32 << 20;
        let mut in_flight = 0;
        for Transfer { from, tensor, array, range, transposed_rows, was_split } in &self.transfers {
            let mut read =
                |range| checkpoint.with_file(from.file, |file| file.read(&from.entry, range));
            let matrix =
                transposed_rows.map(|rows| read(range.clone()).map(|all| transposed(&all, rows)));
            let matrix = matrix.transpose()?;
            for piece in pieces(range.len(), arrays.piece_len(*tensor)) {
                let piece = range.start + piece.start..range.start + piece.end;
                let mut values = match &matrix {
                    Some(matrix) => Values::nearest(&matrix[piece.clone()], Storage::F32),
                    None => read(piece.clone())?,
                };
                if let Some(was_split) = *was_split {
                    let mut numbers = values.to_f32().into_owned();
                    numbers.iter_mut().for_each(|number| *number = untied(*number, was_split));
                    values = Values::of_f32(&numbers);
                }
                in_flight += values.len * size_of::<f32>();
                arrays.load(*tensor, *array, piece.start, values)?;
                if in_flight >= BYTES_IN_FLIGHT {
                    device.wait_for([]).wait().await?;
                    in_flight = 0;
                }
            }
        }
        device.wait_for([]).wait().await
    }
}
