//! What the host reads from a compiled kernel, which is an ELF file.

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::endian::LittleEndian;

/// What the kernel declares with `NIBBLE_SHARED_BYTES`, or 0.
pub fn declared_shared_bytes(cubin: &[u8]) -> Result<u32> {
    declared(cubin, "nibble_shared_bytes")
}

/// Whether it declares `NIBBLE_COOPERATIVE`.
pub fn is_cooperative(cubin: &[u8]) -> Result<bool> {
    Ok(declared(cubin, "nibble_cooperative")? != 0)
}

/// The value of a `u32`, or 0 if there is none.
fn declared(cubin: &[u8], wanted: &str) -> Result<u32> {
    let file = ElfBytes::<LittleEndian>::minimal_parse(cubin)?;
    let (symbols, names) = file.symbol_table()?.context("the CUBIN has no symbols")?;
    let found = symbols.iter().find(|symbol| names.get(symbol.st_name as usize).is_ok_and(|name| name == wanted));
    let Some(symbol) = found else { return Ok(0) };
    let section = file.section_headers().context("the CUBIN has no sections")?.get(symbol.st_shndx.into())?;
    let value = file.section_data(&section)?.0.get(symbol.st_value as usize..).and_then(<[u8]>::first_chunk);
    Ok(u32::from_le_bytes(*value.with_context(|| format!("the CUBIN's {wanted} has no value"))?))
}
