//! Compiled kernels on disk.
//!
//! An entry is the compiler's output followed by its checksum, and appears by an atomic rename. So processes may
//! share a folder, and a damaged entry is compiled again. Beside each entry lies its [`Variant`] as JSON.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::KernelSpec;
use crate::sources::File;

static STARTED: AtomicUsize = AtomicUsize::new(0);
static FINISHED: AtomicUsize = AtomicUsize::new(0);

/// How many compilations this process has started, and how many of those have ended.
pub fn compilations() -> (usize, usize) {
    let finished = FINISHED.load(Ordering::SeqCst);
    (STARTED.load(Ordering::SeqCst), finished)
}

/// A [`KernelSpec`] and the architecture that it is written for, in a form that can be stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    pub source: String,
    pub name: String,
    pub arch: u32,
    pub defines: Vec<(String, String)>,
    #[serde(default)]
    pub arguments: String,
}

impl Variant {
    pub fn new(spec: &KernelSpec, arch: u32) -> Self {
        let defines = spec.defines.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Self { source: spec.source.into(), name: spec.name.clone(), arch, defines, arguments: spec.arguments.clone() }
    }

    /// The `-D` flags, which all compilers spell alike.
    pub fn macro_flags(&self) -> Vec<String> {
        let fixed = [format!("-DNIBBLE_NAME={}", self.name), format!("-DNIBBLE_ARCH={}", self.arch)];
        let arguments = (!self.arguments.is_empty()).then(|| format!("-DNIBBLE_ARGUMENTS={}", self.arguments));
        let defines = self.defines.iter().map(|(key, value)| format!("-D{key}={value}"));
        fixed.into_iter().chain(defines).chain(arguments).collect()
    }
}

impl std::fmt::Display for Variant {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} ({}", self.name, self.source)?;
        self.defines.iter().try_for_each(|(key, value)| write!(f, " {key}={value}"))?;
        write!(f, ")")
    }
}

/// Everything that a compiler's output depends on.
pub struct Recipe<'a> {
    pub variant: Variant,
    /// The source first, then what it includes.
    pub files: Vec<File<'a>>,
    pub flags: Vec<String>,
    /// The compiler's name and version.
    pub compiler: &'a str,
}

pub struct Binary {
    pub bytes: Vec<u8>,
    /// A file that begins with `bytes`, unless the folder cannot be written.
    pub path: Option<PathBuf>,
}

impl Recipe<'_> {
    /// Finds the binary in `folder`, or builds it and leaves it there.
    pub fn fetch(&self, folder: &Path, extension: &str, build: impl FnOnce() -> Result<Vec<u8>>) -> Result<Binary> {
        let key = xxh3_128(&serde_json::to_vec(&(&self.files, &self.flags, self.compiler))?);
        let path = folder.join(format!("{}-{key:032x}.{extension}", self.variant.name));
        if let Some(bytes) = read_intact(&path) {
            return Ok(Binary { bytes, path: Some(path) });
        }
        STARTED.fetch_add(1, Ordering::SeqCst);
        let built = build();
        FINISHED.fetch_add(1, Ordering::SeqCst);
        let bytes = built?;
        let stored = self.store(folder, &path, &bytes).inspect_err(|error| {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                eprintln!(
                    "nibble: warning: cannot write to {} ({error}), so every process compiles its kernels anew. \
                     Set cache_dir to a writable folder.",
                    folder.display()
                );
            });
        });
        Ok(Binary { bytes, path: stored.is_ok().then_some(path) })
    }

    fn store(&self, folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        write_atomically(folder, &path.with_extension("json"), &serde_json::to_vec(&self.variant)?)?;
        write_intact(path, bytes)
    }
}

/// Writes an entry, and makes its folder.
pub(crate) fn write_intact(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    write_atomically(folder, path, &[bytes, &xxh3_128(bytes).to_le_bytes()].concat())
}

pub(crate) fn read_intact(path: &Path) -> Option<Vec<u8>> {
    let stored = fs::read(path).ok()?;
    let (bytes, checksum) = stored.split_last_chunk()?;
    (xxh3_128(bytes).to_le_bytes() == *checksum).then(|| bytes.to_vec())
}

fn write_atomically(folder: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    // Unlike a temporary file's default, these permissions let other users share the folder as the umask allows.
    let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recipe() -> Recipe<'static> {
        let variant = Variant::new(&KernelSpec::new("a.cu", "a").with("T", "f16"), 80);
        Recipe { flags: variant.macro_flags(), variant, files: vec![("a.cu", "x"), ("b.cuh", "y")], compiler: "1" }
    }

    fn fetch(recipe: &Recipe, folder: &Path, built: &str) -> Binary {
        recipe.fetch(folder, "bin", || Ok(built.into())).unwrap()
    }

    #[test]
    fn an_entry_is_reused_until_an_ingredient_changes() {
        let folder = tempfile::tempdir().unwrap();
        let path = fetch(&recipe(), folder.path(), "old").path.unwrap();
        assert_eq!(fetch(&recipe(), folder.path(), "new").bytes, b"old");
        let recorded: Variant = serde_json::from_slice(&fs::read(path.with_extension("json")).unwrap()).unwrap();
        assert_eq!(recorded, recipe().variant);
        for changed in [
            Recipe { compiler: "2", ..recipe() },
            Recipe { flags: vec![], ..recipe() },
            Recipe { files: vec![("a.cu", "x"), ("b.cuh", "z")], ..recipe() },
        ] {
            assert_eq!(fetch(&changed, folder.path(), "new").bytes, b"new");
        }
    }

    #[test]
    fn a_damaged_entry_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let damages: [fn(&mut Vec<u8>); 3] = [|bytes| bytes[0] ^= 1, |bytes| bytes.truncate(17), Vec::clear];
        for (round, damage) in damages.into_iter().enumerate() {
            let path = fetch(&recipe(), folder.path(), "first").path.unwrap();
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(&path, bytes).unwrap();
            let rebuilt = format!("round {round}");
            assert_eq!(fetch(&recipe(), folder.path(), &rebuilt).bytes, rebuilt.as_bytes());
            assert_eq!(fetch(&recipe(), folder.path(), "again").bytes, rebuilt.as_bytes());
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_costs_only_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let binary = fetch(&recipe(), &file.path().join("below a file"), "built");
        assert_eq!((binary.bytes, binary.path), (b"built".to_vec(), None));
    }

    #[test]
    fn writers_may_race() {
        let folder = tempfile::tempdir().unwrap();
        let built = "x".repeat(1 << 20);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(fetch(&recipe(), folder.path(), &built).bytes == built.as_bytes()));
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
