//! A scene's checkpoints. Each attribute is a tensor, and is row-major in the file whatever its layout.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::held::layout::{AttributeSpec, Layout};
use super::held::storage::{HeldAttribute, SplatArray};
use super::settings::{Column, CommonSettings};
use super::{MAX_ROWS, PackedAdam};
use crate::check;
use crate::checkpoint::{
    Arrays, Checkpoint, GroupRecord, LoadOptions, LoadPlan, Loaded, SaveOptions, Snapshot,
};
use crate::error::{Checked, ErrorKind, Result, named, named_async};
use crate::rules::DEFAULT_GROUP;
use crate::runtime::blocking;
use crate::tensor::state::{Extent, Role, StateSpec, Storage};
use crate::tensor::values::Values;
use crate::tensor::{Holder, TensorSchema};

const RULE: &str = "packed_adam";
const GROUPS: &[(&str, &str)] = &[(DEFAULT_GROUP, RULE)];

/// The settings of the file's one group.
#[derive(Serialize, Deserialize)]
struct Record {
    rows: usize,
    #[serde(flatten)]
    shared: CommonSettings,
    /// By attribute.
    columns: BTreeMap<String, Vec<Column>>,
    /// The adopted attributes whose weights were still in the caller's buffers. The file has those
    /// weights. An adopted attribute that is in neither list has no weights in the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    adopted: Vec<String>,
    /// The adopted attributes whose weights had moved to new buffers. The file has those weights
    /// too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    moved: Vec<String>,
    /// The scene's step count, if some attribute has a lower one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    steps: Option<u32>,
    /// Names the order of the rows. It is 0 for the order that the first scene was made with.
    #[serde(default)]
    order: Option<u32>,
}

impl Record {
    /// The order of the rows. A file may state none. Its rows are then in the first order, or in
    /// some other order if they had moved.
    fn order(&self) -> u32 {
        self.order.unwrap_or(u32::from(!self.moved.is_empty()))
    }
}

impl Arrays for Vec<HeldAttribute> {
    fn granule(&self, tensor: usize) -> usize {
        self[tensor].spec.width()
    }

    async fn read(
        &self,
        tensor: usize,
        array: usize,
        range: Range<usize>,
        _: Storage,
    ) -> Checked<Values<'static>> {
        let attribute = &self[tensor];
        let array = SplatArray::ALL[array];
        let rows = range.start / attribute.width(array)..range.end / attribute.width(array);
        Ok(Values::of_f32(&attribute.read(array, rows, Layout::RowMajor).await?))
    }

    fn write(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked {
        let attribute = &self[tensor];
        let array = SplatArray::ALL[array];
        let rows = start / attribute.width(array)..(start + values.len) / attribute.width(array);
        attribute.write(array, rows, Layout::RowMajor, &values.to_f32())
    }
}

/// An attribute of `rows` rows as a tensor. If `has_weights`, adopted weights count as owned.
fn schema_of(spec: &AttributeSpec, rows: usize, has_weights: bool) -> TensorSchema {
    let state = |array: SplatArray| {
        let role = if array == SplatArray::Weights { Role::Weights } else { Role::Rule };
        let is_of_rows = array == SplatArray::ExpAvgSq && spec.has_row_moment;
        let extent = if is_of_rows { Extent::Row } else { Extent::Element };
        StateSpec { extent, ..StateSpec::new(array.name(), role, Storage::F32) }
    };
    TensorSchema {
        layout: Default::default(),
        name: spec.name.clone(),
        group: DEFAULT_GROUP.into(),
        range: 0..rows * spec.width(),
        total: rows * spec.width(),
        shape: Some([rows, spec.width()].into()),
        holder: if has_weights && spec.holder == Holder::Adopted {
            Holder::Owned
        } else {
            spec.holder
        },
        specs: SplatArray::ALL.map(state).into(),
    }
}

/// A load that has passed every check.
struct CheckedLoad {
    plan: LoadPlan,
    rows: usize,
    settings: Option<(CommonSettings, Vec<Column>)>,
    steps: Option<u32>,
    order: u32,
    /// For each attribute, whether it is adopted and takes weights that had moved.
    moves: Vec<bool>,
}

impl PackedAdam {
    /// Saves the weights, the moments, the settings and `metadata`, as
    /// [`Optimizer::save`](crate::Optimizer::save) does. Only lent weights are left out.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        self.save_with(path, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options. A scene is all f32, so the compact form is no smaller.
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        named("save", || self.snapshot()?.save(path.as_ref(), None, options))
    }

    /// Writes a checkpoint from the writer's position on, and leaves the writer at its end.
    pub fn save_to(&self, writer: impl Write + Seek, options: &SaveOptions) -> Result<()> {
        named("save", || self.snapshot()?.save_to(writer, options))
    }

    /// A checkpoint in memory.
    pub fn to_bytes(&self, options: &SaveOptions) -> Result<Vec<u8>> {
        blocking("save", self.to_bytes_async(options))
    }

    /// The [async form](crate#async) of [`to_bytes`](Self::to_bytes).
    pub async fn to_bytes_async(&self, options: &SaveOptions) -> Result<Vec<u8>> {
        named_async("save", async { self.snapshot()?.into_bytes(options).await }).await
    }

    fn specs(&self) -> impl Iterator<Item = &AttributeSpec> {
        self.attributes.iter().map(|attribute| &attribute.spec)
    }

    fn snapshot(&self) -> Checked<Snapshot<'_, Vec<HeldAttribute>>> {
        self.check_no_unfinished_load()?;
        let columns = self
            .specs()
            .map(|spec| (spec.name.to_string(), self.columns[spec.columns.clone()].to_vec()));
        let adopted = |is_moved: bool| {
            let specs = self.specs().filter(|spec| spec.holder == Holder::Adopted);
            specs
                .filter(|spec| spec.is_moved == is_moved)
                .map(|spec| spec.name.to_string())
                .collect()
        };
        let record = Record {
            rows: self.rows,
            shared: self.shared,
            columns: columns.collect(),
            adopted: adopted(false),
            moved: adopted(true),
            order: Some(self.order.unwrap_or(0)),
            steps: self.specs().any(|spec| spec.missed_steps > 0).then_some(self.steps),
        };
        let group = GroupRecord {
            lr_ratio: None,
            follows: false,
            name: DEFAULT_GROUP.into(),
            rule: RULE.into(),
            settings: serde_json::json!(record),
        };
        Ok(Snapshot {
            lr_factors: Vec::new(),
            clocks: Vec::new(),
            groups: vec![group],
            tensors: self.specs().map(|spec| schema_of(spec, self.rows, true)).collect(),
            steps: self.specs().map(|spec| self.steps - spec.missed_steps).collect(),
            loss_scale: None,
            skipped_steps: 0,
            arrays: &self.attributes,
        })
    }

    /// Restores what [`save`](Self::save) wrote, and returns its metadata.
    ///
    /// The attributes must have the same names and numbers of columns, in any order and layout.
    /// Adopted weights are restored too. The scene takes the file's number of rows, and gets new
    /// buffers if that number differs from its own. An adopted buffer is given up for a new one
    /// only if this scene or the saved scene has been densified. A file that does not fit or is
    /// damaged changes nothing. After a load that fails halfway, the scene refuses steps,
    /// densifications and saves until another load has replaced that state.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        let mut checkpoint = named("load", || Checkpoint::at(path.as_ref()))?;
        Ok(self.restore(&mut checkpoint, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), from an open checkpoint and with options.
    ///
    /// The scene keeps its rows if the options keep weights that are not lent, or if an attribute
    /// is missing from the file. The file must then have as many rows, and is refused if the scene
    /// has been densified since the file was saved.
    pub fn restore(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        blocking("load", self.restore_async(checkpoint, options))
    }

    /// The [async form](crate#async) of [`restore`](Self::restore). A future that is dropped
    /// halfway counts as a load that failed halfway.
    pub async fn restore_async(
        &mut self,
        checkpoint: &mut Checkpoint<'_>,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        named_async("load", async {
            self.check_not_capturing("a load", "the file's arrays would not reach the device")?;
            let CheckedLoad { plan, rows, settings, steps, order, moves } =
                self.check(checkpoint, options)?;
            let resized = (rows != self.rows).then(|| self.blank(rows)).transpose()?;
            // New buffers replace the scene only once they are full.
            if resized.is_none() {
                self.unfinished.begin(&plan);
            }
            plan.copy(checkpoint, resized.as_ref().unwrap_or(&self.attributes), &self.device)
                .await?;
            resized.map_or(Ok(()), |attributes| self.replace_scene(rows, attributes))?;
            self.order = Some(order);
            if let Some(settings) = settings {
                ((self.shared, self.columns), self.table_is_current) = (settings, false);
            }
            if let Some(steps) = steps {
                // An attribute that the file lacks keeps its count.
                let counts = self.specs().zip(&plan.steps);
                let counts: Vec<_> = counts
                    .map(|(spec, own)| own.unwrap_or(self.steps - spec.missed_steps))
                    .collect();
                self.steps = counts.iter().copied().fold(steps, u32::max);
                for (attribute, count) in self.attributes.iter_mut().zip(counts) {
                    attribute.spec.missed_steps = self.steps - count;
                }
            }
            for (attribute, moves) in self.attributes.iter_mut().zip(moves) {
                attribute.spec.is_moved |= moves;
            }
            self.unfinished.end(&plan);
            Ok(plan.loaded)
        })
        .await
    }

    fn blank(&self, rows: usize) -> Checked<Vec<HeldAttribute>> {
        self.specs()
            .map(|spec| HeldAttribute::new(&self.device, spec.moved(), rows, None, None))
            .collect()
    }

    fn check(&self, checkpoint: &mut Checkpoint, options: &LoadOptions) -> Checked<CheckedLoad> {
        // The record is needed for its rows even if its settings are not taken.
        let present: Vec<_> = self.specs().map(|spec| schema_of(spec, self.rows, false)).collect();
        let json = checkpoint.settings_for(GROUPS, &present, &LoadOptions::new())?[0];
        let json = check::present("the file's group of packed Adam", json)?;
        let record = Record::deserialize(&json.settings)
            .map_err(|error| checkpoint.bad_settings(DEFAULT_GROUP, &error))?;
        check::at_most("the file's number of rows", record.rows as u64, MAX_ROWS as u64)?;
        let columns: HashMap<_, _> =
            record.columns.iter().map(|(name, columns)| (options.renamed(name), columns)).collect();
        let moved: HashSet<_> = record.moved.iter().map(|name| options.renamed(name)).collect();
        let adopted: HashSet<_> = record.adopted.iter().map(|name| options.renamed(name)).collect();
        let had_moved = |spec: &AttributeSpec| moved.contains(&*spec.name);
        let has_weights = |spec: &AttributeSpec| had_moved(spec) || adopted.contains(&*spec.name);
        let is_replaced = |spec: &AttributeSpec| {
            let takes_weights = spec.holder == Holder::Owned || has_weights(spec);
            (spec.holder == Holder::Lent || takes_weights && !options.keep_weights)
                && (!options.allow_missing || columns.contains_key(&*spec.name))
        };
        // A program that never densifies would not know to fetch new buffers.
        let may_move = |spec: &AttributeSpec| {
            spec.holder != Holder::Adopted || spec.is_moved || had_moved(spec)
        };
        let takes_rows = self.specs().all(|spec| is_replaced(spec) && may_move(spec));
        let rows = if takes_rows { record.rows } else { self.rows };
        self.specs().try_for_each(|spec| spec.check_rows(rows))?;
        if let Some(kept) = self.specs().find(|spec| !is_replaced(spec)) {
            self.check_order(record.order(), kept)?;
        }

        let schemas = self.specs().map(|spec| schema_of(spec, rows, has_weights(spec)));
        let schemas: Vec<_> = schemas.collect();
        let settings =
            (!options.keep_settings).then(|| self.settings_in(&record, &columns)).transpose()?;
        let plan = LoadPlan::new(checkpoint, GROUPS, &schemas, options)?;
        plan.check_granules(checkpoint, &schemas, |tensor| self.attributes[tensor].spec.width())?;
        let steps = scene_steps(&schemas, &plan.steps, record.steps)?;
        for (spec, _) in self.specs().zip(&plan.steps).filter(|(_, step)| step.is_some()) {
            let name = format_args!("the file's list of columns of {:?}", spec.name);
            let count = check::present(name, columns.get(&*spec.name))?.len();
            check::length(name, count, "the attribute's", spec.width())?;
        }
        Ok(CheckedLoad {
            plan,
            rows,
            settings: settings.map(|columns| (record.shared, columns)),
            steps,
            order: record.order(),
            moves: self
                .specs()
                .map(|spec| spec.holder == Holder::Adopted && is_replaced(spec) && had_moved(spec))
                .collect(),
        })
    }

    /// Checks that a file whose rows are in `order` can be joined with the rows that `kept` has
    /// now.
    fn check_order(&self, order: u32, kept: &AttributeSpec) -> Checked {
        if self.order.is_none_or(|own| own == order) {
            return Ok(());
        }
        let clash = ErrorKind::Combination {
            first: "a checkpoint with another order of splats".into(),
            second: format!("the present rows of {:?}, which this load would keep", kept.name),
        };
        Err(clash.advise(
            "a densification lies between the two. Load the checkpoint into a new `PackedAdam` that \
             has the weights from the time of the save",
        ))
    }

    /// Each column's settings: those of the file if it has the attribute with the same width, and otherwise the
    /// present settings.
    fn settings_in(
        &self,
        record: &Record,
        columns: &HashMap<String, &Vec<Column>>,
    ) -> Checked<Vec<Column>> {
        record.shared.check()?;
        let mut all = self.columns.clone();
        for HeldAttribute { spec, .. } in &self.attributes {
            if let Some(columns) =
                columns.get(&*spec.name).filter(|columns| columns.len() == spec.width())
            {
                columns.iter().try_for_each(Column::check)?;
                all[spec.columns.clone()].copy_from_slice(columns);
            }
        }
        Ok(all)
    }
}

/// The scene's step count. If the file has `stated` none, every attribute in it must have the same.
fn scene_steps(
    schemas: &[TensorSchema],
    steps: &[Option<u32>],
    stated: Option<u32>,
) -> Checked<Option<u32>> {
    let Some(&first) = steps.iter().flatten().next() else { return Ok(None) };
    for (schema, step) in
        schemas.iter().zip(steps).filter_map(|(schema, &step)| Some((schema, step?)))
    {
        let name = format_args!("the file's step count of {:?}", schema.name);
        match stated {
            Some(most) => check::at_most(name, step.into(), most.into())?,
            None => check::same(name, step, first)?,
        }
    }
    Ok(stated.or(Some(first)))
}
