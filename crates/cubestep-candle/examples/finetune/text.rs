//! The text, as tokens.
//!
//! A *window* is a piece of the text in which each token but the first is predicted. Neighbouring
//! windows share one token, so that no prediction is left out.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use tokenizers::Tokenizer;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// The tokenizer takes over 100 bytes for each byte, so it gets the text in pieces of about this size.
const PIECE_BYTES: usize = 1 << 18;
/// A tenth of the text is held out, but no more windows than hold this many tokens.
const HELD_OUT_TOKENS: usize = 2048;
const DEFAULT_PROMPT_TOKENS: usize = 12;
const MAX_PROMPT_TOKENS: usize = 2048;

/// The file's text, with no byte order mark, and with the line ends of Unix.
pub fn read(path: &Path) -> Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    let limit = MAX_FILE_BYTES >> 20;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{name} is larger than the limit of {limit} MiB");
    ensure!(!bytes.contains(&0), "{name} is UTF-16, or is not text; save it as UTF-8");
    let text = String::from_utf8(bytes)
        .with_context(|| format!("{name} is in another encoding; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    ensure!(!text.trim().is_empty(), "{name} is empty");
    Ok(text)
}

pub fn load_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)
        .map_err(Error::from_boxed)
        .with_context(|| format!("cannot read {}", path.display()))?;
    // Some tokenizers are saved with a fixed length, which would cut the text short.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

/// The text of `tokens` as a quotation, with no character that a terminal would take for a command.
pub fn quote(tokens: &[u32], tokenizer: &Tokenizer) -> Result<String> {
    let text = tokenizer.decode(tokens, false).map_err(Error::from_boxed)?;
    let is_command = |character: char| character.is_control() && character != '\t';
    let quoted = |line: &str| format!("  | {}", line.replace(is_command, "\u{fffd}"));
    Ok(text.lines().map(quoted).collect::<Vec<_>>().join("\n"))
}

fn encode(mut text: &str, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let mut end = text.floor_char_boundary(PIECE_BYTES);
        if end < text.len() {
            end = text[..end].rfind('\n').map_or(end, |line_end| line_end + 1);
        }
        let encoding = tokenizer.encode_fast(&text[..end], false).map_err(Error::from_boxed)?;
        tokens.extend(encoding.get_ids());
        text = &text[end..];
    }
    ensure!(
        tokens.iter().all(|&token| (token as usize) < vocab_size),
        "the tokenizer has more tokens than the model's {vocab_size}"
    );
    Ok(tokens)
}

pub struct Corpus {
    tokens: Vec<u32>,
    vocab_size: usize,
    /// The number of tokens that a window predicts.
    context: usize,
    /// The first windows are for training, and the next are held out.
    training_windows: usize,
    held_out_windows: usize,
}

impl Corpus {
    pub fn new(
        text: &str,
        tokenizer: &Tokenizer,
        context: usize,
        vocab_size: usize,
    ) -> Result<Self> {
        let tokens = encode(text, tokenizer, vocab_size)?;
        let windows = tokens.len().saturating_sub(1) / context;
        ensure!(
            windows >= 2,
            "the text is too short: it has {} tokens, and needs {} with --context {context}",
            tokens.len(),
            2 * context + 1,
        );
        let held_out_windows = (windows / 10).min(HELD_OUT_TOKENS / context).max(1);
        let training_windows = windows - held_out_windows;
        Ok(Self { tokens, vocab_size, context, training_windows, held_out_windows })
    }

    pub fn checksum(&self) -> u32 {
        crc32fast::hash(bytemuck::cast_slice(&self.tokens))
    }

    pub fn training_token_count(&self) -> usize {
        self.training_windows * self.context
    }

    fn window(&self, index: usize) -> &[u32] {
        &self.tokens[index * self.context..][..=self.context]
    }

    pub fn held_out(&self) -> Vec<&[u32]> {
        (0..self.held_out_windows).map(|index| self.window(self.training_windows + index)).collect()
    }

    /// The training windows without end, shuffled anew in each epoch, after the first `used`. The
    /// order depends on the seed alone, so a checkpoint needs no state for it.
    pub fn training(&self, seed: u64, used: usize) -> impl Iterator<Item = &[u32]> {
        let first_seed = fastrand::Rng::with_seed(seed).u64(..);
        let shuffled = move |epoch: usize| {
            let mut order: Vec<_> = (0..self.training_windows).collect();
            fastrand::Rng::with_seed(first_seed.wrapping_add(epoch as u64)).shuffle(&mut order);
            order
        };
        let epochs = used / self.training_windows..;
        epochs.flat_map(shuffled).skip(used % self.training_windows).map(|index| self.window(index))
    }

    /// The tokens of `chosen`, or else the start of the held-out text.
    pub fn prompt(&self, chosen: Option<&str>, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let Some(chosen) = chosen else {
            let held_out = self.window(self.training_windows);
            return Ok(held_out.iter().copied().take(DEFAULT_PROMPT_TOKENS).collect());
        };
        let tokens = encode(chosen, tokenizer, self.vocab_size)?;
        ensure!(
            (1..=MAX_PROMPT_TOKENS).contains(&tokens.len()),
            "--prompt must have from 1 to {MAX_PROMPT_TOKENS} tokens, and has {}",
            tokens.len()
        );
        Ok(tokens)
    }
}
