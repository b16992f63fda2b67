//! One array of one part, which the host reads and writes as f32 however the device holds it.

use std::ops::Range;

use half::{bf16, f16};

use super::blocks;
use crate::error::Checked;
use crate::{Buffer, Code, DType, TILE};

pub(super) enum Stored {
    /// Weights, or state in f32.
    Plain(Buffer),
    /// State in bf16.
    Bf16(Buffer),
    /// State in 8 bits, its length and its code.
    Blocks(Buffer, usize, Code),
    /// Master weights, and the 16-bit weights that follow them.
    Master(Buffer, Buffer),
}

impl Stored {
    pub fn weights(weights: Buffer, master: Option<Buffer>) -> Self {
        match master {
            Some(master) => Self::Master(master, weights),
            None => Self::Plain(weights),
        }
    }

    pub fn read(&self, range: Range<usize>) -> Checked<Vec<f32>> {
        match self {
            Self::Plain(buffer) | Self::Bf16(buffer) => buffer.view(range).to_f32(),
            Self::Blocks(words, len, code) => {
                let (words, tiles) = whole_tiles(words, *len, &range);
                let values = blocks::decode(&words.to_vec()?, tiles.len(), *code);
                Ok(values[range.start - tiles.start..][..range.len()].to_vec())
            }
            Self::Master(master, weights) => {
                let mut values = master.view(range.clone()).to_vec::<f32>()?;
                // As the next step will: a weight that was set from outside replaces its master.
                for (value, weight) in values.iter_mut().zip(weights.view(range).to_f32()?) {
                    let rounded = match weights.dtype() {
                        DType::F16 => f16::from_f32(*value).to_f32(),
                        _ => bf16::from_f32(*value).to_f32(),
                    };
                    if rounded.to_bits() != weight.to_bits() {
                        *value = weight;
                    }
                }
                Ok(values)
            }
        }
    }

    /// Sets the elements from `start` on to the nearest that the array can hold.
    pub fn write(&self, start: usize, values: &[f32]) -> Checked {
        let range = start..start + values.len();
        match self {
            Self::Plain(buffer) => buffer.view(range).copy_from_f32(values),
            Self::Bf16(buffer) => {
                let least = bf16::MIN_POSITIVE_SUBNORMAL.to_f32();
                let never_zero = values.iter().map(|&value| match value.abs() {
                    size if size > 0.0 && size < least => least.copysign(value),
                    _ => value,
                });
                buffer.view(range).copy_from_f32(&never_zero.collect::<Vec<_>>())
            }
            Self::Blocks(words, len, code) => {
                let (words, tiles) = whole_tiles(words, *len, &range);
                let mut all = blocks::decode(&words.to_vec()?, tiles.len(), *code);
                all[start - tiles.start..][..values.len()].copy_from_slice(values);
                words.copy_from(&blocks::encode(&all, *code))
            }
            Self::Master(master, weights) => {
                master.view(range.clone()).copy_from(values)?;
                weights.view(range).copy_from_f32(values)
            }
        }
    }
}

/// The words and the elements of the tiles that `range` lies in, of an 8-bit array of `len`.
fn whole_tiles(words: &Buffer, len: usize, range: &Range<usize>) -> (Buffer, Range<usize>) {
    let tiles = range.start / TILE * TILE..range.end.next_multiple_of(TILE).min(len);
    (words.view(blocks::words(tiles.start)..blocks::words(tiles.end)), tiles)
}
