//! A scene's checkpoints. Each attribute is a tensor, and is row-major in the file whatever its layout.

use std::collections::{BTreeMap, HashMap};
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::settings::{Column, Shared};
use super::storage::{HeldAttribute, SplatArray};
use super::{MAX_ROWS, PackedAdam};
use crate::check;
use crate::checkpoint::{
    Arrays, Checkpoint, GroupRecord, Holder, LoadOptions, LoadPlan, Loaded, SaveOptions, Snapshot,
    TensorSchema,
};
use crate::error::{Checked, Result, named};
use crate::plan::state::{Role, StateSpec, Storage};
use crate::plan::values::Values;
use crate::rules::DEFAULT_GROUP;

const RULE: &str = "packed_adam";
const GROUPS: &[(&str, &str)] = &[(DEFAULT_GROUP, RULE)];

/// The settings of the file's one group.
#[derive(Serialize, Deserialize)]
struct Record {
    rows: usize,
    #[serde(flatten)]
    shared: Shared,
    /// By attribute.
    columns: BTreeMap<String, Vec<Column>>,
}

/// A scene's attributes, as saving and loading reach them.
struct Scene<'a>(&'a [HeldAttribute]);

impl Arrays for Scene<'_> {
    fn granule(&self, tensor: usize) -> usize {
        self.0[tensor].spec.width()
    }

    fn read(
        &self,
        tensor: usize,
        array: usize,
        range: Range<usize>,
        _: Storage,
    ) -> Checked<Values<'static>> {
        let rows = range.start / self.granule(tensor)..range.end / self.granule(tensor);
        Ok(Values::of_f32(&self.0[tensor].read(SplatArray::ALL[array], rows, Layout::RowMajor)?))
    }

    fn write(&self, tensor: usize, array: usize, start: usize, values: Values) -> Checked {
        let rows = start / self.granule(tensor)..(start + values.len) / self.granule(tensor);
        self.0[tensor].write(SplatArray::ALL[array], rows, Layout::RowMajor, &values.to_f32())
    }
}

impl PackedAdam {
    /// Saves the moments, the settings, the owned weights and `metadata`, as
    /// [`Optimizer::save`](crate::Optimizer::save) does.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        self.save_with(path, &metadata.clone().into())
    }

    /// [`save`](Self::save), with options. A scene is all f32, so the compact form is no smaller.
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        self.with_snapshot(|snapshot| snapshot.save(path.as_ref(), None, options))
    }

    /// Writes a checkpoint from the writer's position on, and leaves the writer at its end.
    pub fn save_to(&self, writer: impl Write + Seek, options: &SaveOptions) -> Result<()> {
        self.with_snapshot(|snapshot| snapshot.save_to(writer, options))
    }

    /// A checkpoint in memory.
    pub fn to_bytes(&self, options: &SaveOptions) -> Result<Vec<u8>> {
        self.with_snapshot(|snapshot| snapshot.into_bytes(options))
    }

    fn with_snapshot<T>(&self, save: impl FnOnce(Snapshot) -> Checked<T>) -> Result<T> {
        let specs = self.attributes.iter().map(|attribute| &attribute.spec);
        let columns =
            specs.map(|spec| (spec.name.to_string(), self.columns[spec.columns.clone()].to_vec()));
        let record = Record { rows: self.rows, shared: self.shared, columns: columns.collect() };
        let group = GroupRecord {
            name: DEFAULT_GROUP.into(),
            rule: RULE.into(),
            settings: serde_json::json!(record),
        };
        named("save", || {
            save(Snapshot {
                groups: vec![group],
                tensors: &self.schemas(self.rows),
                steps: vec![self.steps; self.attributes.len()],
                loss_scale: None,
                skipped_steps: 0,
                arrays: &Scene(&self.attributes),
            })
        })
    }

    fn schemas(&self, rows: usize) -> Vec<TensorSchema> {
        let role = |array| if array == SplatArray::Weights { Role::Weights } else { Role::Rule };
        let specs =
            SplatArray::ALL.map(|array| StateSpec::new(array.name(), role(array), Storage::F32));
        let schema = |HeldAttribute { spec, .. }: &HeldAttribute| TensorSchema {
            name: spec.name.clone(),
            group: DEFAULT_GROUP.into(),
            range: 0..rows * spec.width(),
            total: rows * spec.width(),
            shape: Some([rows, spec.width()].into()),
            holder: if spec.owned { Holder::Owned } else { Holder::Adopted },
            specs: specs.into(),
        };
        self.attributes.iter().map(schema).collect()
    }

    /// Restores what [`save`](Self::save) wrote, and returns its metadata.
    ///
    /// The attributes must have the same names and numbers of columns, in any order and layout. If all attributes
    /// are owned, the scene takes the file's number of rows, and gets new buffers if that number differs from its
    /// own. A file that does not fit or is damaged changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        let mut checkpoint = named("load", || Checkpoint::at(path.as_ref()))?;
        Ok(self.restore(&mut checkpoint, &LoadOptions::new())?.metadata)
    }

    /// [`load`](Self::load), from an open checkpoint and with options.
    ///
    /// The scene keeps its number of rows, which the file must then have, if the options keep the weights or if
    /// an attribute is missing from the file.
    pub fn restore(
        &mut self,
        checkpoint: &mut Checkpoint,
        options: &LoadOptions,
    ) -> Result<Loaded> {
        named("load", || {
            // The record is needed for its rows even if its settings are not taken.
            let json =
                checkpoint.settings_for(GROUPS, &self.schemas(self.rows), &LoadOptions::new())?[0];
            let json = check::present("the file's group of packed Adam", json)?;
            let record = Record::deserialize(json)
                .map_err(|error| checkpoint.bad_settings(DEFAULT_GROUP, &error))?;
            check::at_most("the file's number of rows", record.rows as u64, MAX_ROWS as u64)?;
            let columns: HashMap<_, _> = record
                .columns
                .iter()
                .map(|(name, columns)| (options.renamed(name), columns))
                .collect();
            let is_replaced = |HeldAttribute { spec, .. }: &HeldAttribute| {
                spec.owned
                    && !options.keep_weights
                    && (!options.allow_missing || columns.contains_key(&*spec.name))
            };
            let rows =
                if self.attributes.iter().all(is_replaced) { record.rows } else { self.rows };

            let schemas = self.schemas(rows);
            let settings = (!options.keep_settings)
                .then(|| self.settings_in(&record, &columns))
                .transpose()?;
            let plan = LoadPlan::new(checkpoint, GROUPS, &schemas, options)?;
            plan.check_granules(checkpoint, &schemas, |tensor| {
                self.attributes[tensor].spec.width()
            })?;
            let steps = common_step(&schemas, &plan.steps)?;
            for (HeldAttribute { spec, .. }, _) in
                self.attributes.iter().zip(&plan.steps).filter(|(_, step)| step.is_some())
            {
                let name = format_args!("the file's list of columns of {:?}", spec.name);
                check::length(
                    name,
                    check::present(name, columns.get(&*spec.name))?.len(),
                    "the attribute's",
                    spec.width(),
                )?;
            }

            let blank = |old: &HeldAttribute| {
                HeldAttribute::new(&self.device, old.spec.clone(), rows, None, None)
            };
            let resized = (rows != self.rows)
                .then(|| self.attributes.iter().map(blank).collect::<Checked<Vec<_>>>());
            let resized = resized.transpose()?;
            plan.copy(
                checkpoint,
                &Scene(resized.as_ref().unwrap_or(&self.attributes)),
                &self.device,
            )?;
            resized.map_or(Ok(()), |attributes| self.replace_scene(rows, attributes))?;
            if let Some(columns) = settings {
                (self.shared, self.columns, self.table_is_current) =
                    (record.shared, columns, false);
            }
            self.steps = steps.unwrap_or(self.steps);
            Ok(plan.loaded)
        })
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

/// The step count, which every attribute in the file must have.
fn common_step(schemas: &[TensorSchema], steps: &[Option<u32>]) -> Checked<Option<u32>> {
    let first = steps.iter().flatten().next().copied();
    for (schema, step) in
        schemas.iter().zip(steps).filter_map(|(schema, &step)| Some((schema, step?)))
    {
        check::same(
            format_args!("the file's step count of {:?}", schema.name),
            step,
            first.unwrap_or(step),
        )?;
    }
    Ok(first)
}
