//! A scene's checkpoints. Each attribute is a tensor, and is row-major in the file whatever its layout.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::host::Array;
use super::settings::Shared;
use super::storage::Stored;
use super::{Column, Layout, MAX_ROWS, PackedAdam};
use crate::checkpoint::{self, GroupRecord, Manifest, Reader, TensorRecord};
use crate::error::{Checked, Result, named};
use crate::{Optimizer, check};

const GROUP: &str = Optimizer::DEFAULT_GROUP;
const RULE: &str = "packed_adam";

/// The settings of the file's one group.
#[derive(Serialize, Deserialize)]
struct Record {
    rows: usize,
    #[serde(flatten)]
    shared: Shared,
    /// By attribute.
    columns: BTreeMap<String, Vec<Column>>,
}

fn saved_arrays(attributes: &[Stored]) -> impl Iterator<Item = (&Stored, Array)> {
    let all = attributes.iter().flat_map(|attribute| Array::ALL.map(|array| (attribute, array)));
    all.filter(|(attribute, array)| attribute.shape.owned || *array != Array::Weights)
}

impl PackedAdam {
    /// Saves the moments, the settings, the owned weights and `metadata`, as [`Optimizer::save`] does.
    pub fn save(&self, path: impl AsRef<Path>, metadata: &BTreeMap<String, String>) -> Result<()> {
        named("save", || {
            let shapes = self.attributes.iter().map(|attribute| &attribute.shape);
            let columns = shapes.clone().map(|shape| {
                (shape.name.to_string(), self.columns[shape.columns.clone()].to_vec())
            });
            let record =
                Record { rows: self.rows, shared: self.shared, columns: columns.collect() };
            let manifest = Manifest {
                groups: vec![GroupRecord {
                    name: GROUP.into(),
                    rule: RULE.into(),
                    settings: serde_json::json!(record),
                }],
                tensors: self.tensor_records(self.rows),
                loss_scale: None,
            };
            let arrays = saved_arrays(&self.attributes).map(|(attribute, array)| {
                let width = attribute.shape.width();
                checkpoint::Array {
                    tensor: &attribute.shape.name,
                    name: array.name(),
                    len: self.rows * width,
                    row: width,
                    read: Box::new(move |range| {
                        attribute.read(
                            array,
                            range.start / width..range.end / width,
                            Layout::RowMajor,
                        )
                    }),
                }
            });
            let steps = shapes.map(|shape| (&*shape.name, self.steps));
            checkpoint::save(path.as_ref(), None, &manifest, steps, arrays, metadata)
        })
    }

    /// Restores what [`save`](Self::save) wrote, and returns its metadata.
    ///
    /// The attributes must have the same names and numbers of columns, in any order and layout. If all
    /// are owned, the scene takes the file's number of rows, in new buffers where that differs. A file
    /// that does not fit changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<BTreeMap<String, String>> {
        named("load", || {
            let mut file = Reader::open(path.as_ref())?;
            let json = file.settings_of([(GROUP, RULE)].into_iter())?[0];
            let record =
                Record::deserialize(json).map_err(|error| file.bad_settings(GROUP, &error))?;
            check::at_most("the file's number of rows", record.rows as u64, MAX_ROWS as u64)?;
            let rows = if self.attributes.iter().all(|attribute| attribute.shape.owned) {
                record.rows
            } else {
                self.rows
            };
            file.expect_tensors(&self.tensor_records(rows))?;
            let arrays = saved_arrays(&self.attributes);
            file.expect_arrays(arrays.map(|(attribute, array)| {
                (&*attribute.shape.name, array.name(), rows * attribute.shape.width())
            }))?;
            let (columns, steps) = (self.columns_in(&record)?, self.steps_in(&mut file)?);

            let resized = (rows != self.rows).then(|| {
                let blank =
                    |old: &Stored| Stored::new(&self.device, old.shape.clone(), rows, None, None);
                self.attributes.iter().map(blank).collect::<Checked<Vec<_>>>()
            });
            let resized = resized.transpose()?;
            for (attribute, array) in saved_arrays(resized.as_ref().unwrap_or(&self.attributes)) {
                let width = attribute.shape.width();
                file.read(
                    &attribute.shape.name,
                    array.name(),
                    0..rows * width,
                    width,
                    |start, values| {
                        attribute.write(
                            array,
                            start / width..(start + values.len()) / width,
                            Layout::RowMajor,
                            values,
                        )?;
                        self.device.wait_for([])
                    },
                )?;
            }
            if let Some(attributes) = resized {
                self.replace_scene(rows, attributes)?;
            }
            (self.shared, self.columns, self.steps) = (record.shared, columns, steps);
            self.table_is_current = false;
            Ok(file.user_metadata())
        })
    }

    fn tensor_records(&self, rows: usize) -> Vec<TensorRecord> {
        let record = |Stored { shape, .. }: &Stored| TensorRecord {
            name: shape.name.to_string(),
            group: GROUP.into(),
            start: 0,
            total: rows * shape.width(),
        };
        self.attributes.iter().map(record).collect()
    }

    fn columns_in(&self, record: &Record) -> Checked<Vec<Column>> {
        record.shared.check()?;
        let mut all = Vec::new();
        for Stored { shape, .. } in &self.attributes {
            let name = format_args!("the file's list of columns of {:?}", shape.name);
            let columns = check::present(name, record.columns.get(&*shape.name))?;
            check::length(name, columns.len(), "the attribute's", shape.width())?;
            columns.iter().try_for_each(Column::check)?;
            all.extend(columns);
        }
        Ok(all)
    }

    /// The step count, which every attribute has.
    fn steps_in(&self, file: &mut Reader) -> Checked<u32> {
        let mut first = None;
        for Stored { shape, .. } in &self.attributes {
            let step = file.step(&shape.name)?;
            check::same(
                format_args!("the file's step count of {:?}", shape.name),
                step,
                *first.get_or_insert(step),
            )?;
        }
        Ok(first.unwrap_or(0))
    }
}
