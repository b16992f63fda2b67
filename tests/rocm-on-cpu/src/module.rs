//! A code object, with its instructions decoded from the listing of `llvm-objdump`.

use std::collections::HashMap;
use std::error::Error;
use std::io::Write;
use std::process::Command;

use object::{Object, ObjectSegment, ObjectSymbol};

use crate::instructions::{Action, decode};

/// The families of cards that differ in their instructions.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// gfx9, of which only gfx942 is fully known here.
    Cdna,
    /// gfx11.
    Rdna3,
    /// gfx12.
    Rdna4,
}

#[derive(Default)]
pub struct Decoded {
    /// `None` for an instruction that is not known. That is a fault only if it is executed, since
    /// HIP's own code object has kernels that no test needs.
    pub action: Option<Action>,
    pub bytes: u64,
    pub text: String,
}

pub struct Module {
    pub family: Family,
    /// The segments, as a loader lays them out.
    pub image: Vec<u8>,
    /// The address of each kernel's descriptor, by its symbol.
    pub descriptors: HashMap<String, u64>,
    /// By the offset in the image, in words.
    pub instructions: Vec<Decoded>,
}

impl Module {
    pub fn load(elf: &[u8], card: &str) -> Result<Self, Box<dyn Error>> {
        let family = match card.get(..5) {
            Some("gfx11") => Family::Rdna3,
            Some("gfx12") => Family::Rdna4,
            _ => Family::Cdna,
        };
        let file = object::File::parse(elf)?;
        let end = file.segments().map(|segment| segment.address() + segment.size()).max();
        let mut image = vec![0; end.unwrap_or(0) as usize];
        for segment in file.segments() {
            let data = segment.data()?;
            image[segment.address() as usize..][..data.len()].copy_from_slice(data);
        }

        let mut descriptors = HashMap::new();
        for symbol in file.dynamic_symbols() {
            if symbol.name()?.ends_with(".kd") {
                descriptors.insert(symbol.name()?.into(), image.as_ptr() as u64 + symbol.address());
            }
        }

        // A line is a tab, the instruction, and a comment with its address and its words.
        let mut instructions = Vec::new();
        for line in listing(elf)?.lines() {
            let parts = line.strip_prefix('\t').and_then(|line| line.split_once("// "));
            let Some((text, comment)) = parts else { continue };
            let (address, words) = comment.split_once(':').ok_or("a line has no address")?;
            let words = words.split_whitespace().take_while(|word| !word.starts_with(['<', ';']));
            let text = text.trim();
            instructions.resize_with(usize::from_str_radix(address, 16)? / 4, Decoded::default);
            instructions.push(Decoded {
                action: decode(text, family),
                bytes: 4 * words.count() as u64,
                text: text.into(),
            });
        }
        Ok(Self { family, image, descriptors, instructions })
    }

    /// The address of the image's first byte.
    pub fn base(&self) -> u64 {
        self.image.as_ptr() as u64
    }
}

/// With `CUBESTEP_CODE_DIR` set to a folder, it also keeps the listing there.
fn listing(elf: &[u8]) -> Result<String, Box<dyn Error>> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(elf)?;
    let objdump = std::env::var_os("CUBESTEP_OBJDUMP").ok_or("CUBESTEP_OBJDUMP is not set")?;
    let output = Command::new(objdump).arg("--disassemble").arg(file.path()).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    if let Some(folder) = std::env::var_os("CUBESTEP_CODE_DIR") {
        let mut kept = tempfile::Builder::new();
        kept.prefix("listing")
            .suffix(".s")
            .disable_cleanup(true)
            .tempfile_in(folder)?
            .write_all(&output.stdout)?;
    }
    Ok(String::from_utf8(output.stdout)?)
}
