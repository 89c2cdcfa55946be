//! The files below `kernels/`: those embedded at build time, or a folder's. Paths and includes are relative to it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_128;

/// A path and the text of its file.
pub type File<'a> = (&'a str, &'a str);

type Texts = BTreeMap<Cow<'static, str>, Cow<'static, str>>;

static FILES: &[File<'_>] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));
static EMBEDDED: LazyLock<Arc<Texts>> =
    LazyLock::new(|| Arc::new(FILES.iter().map(|&(path, text)| (path.into(), text.into())).collect()));

/// Every kernel includes it, so it tells a folder of kernels from any other.
const LANDMARK: &str = "common/kernel.cuh";

/// Where kernels come from, and where they are kept once compiled.
#[derive(Clone, Debug)]
pub struct KernelOrigin {
    pub sources: Sources,
    pub cache_dir: PathBuf,
}

impl KernelOrigin {
    pub fn embedded(cache_dir: impl Into<PathBuf>) -> Self {
        Self { sources: Sources::default(), cache_dir: cache_dir.into() }
    }
}

/// A whole set of sources, by default the embedded one. Clones share the texts.
#[derive(Clone, PartialEq, Eq)]
pub struct Sources {
    digest: Option<u128>,
    texts: Arc<Texts>,
}

impl Default for Sources {
    fn default() -> Self {
        Self { digest: None, texts: EMBEDDED.clone() }
    }
}

impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").field("edited", &self.edited()).finish()
    }
}

impl Sources {
    /// Reads the whole folder now, so that a later edit cannot give one session kernels of two versions.
    pub fn read(folder: &Path) -> Result<Self> {
        ensure!(folder.join(LANDMARK).is_file(), "it must name a copy of the folder kernels/, which holds {LANDMARK}");
        let mut texts = Texts::new();
        collect(folder, "", &mut texts)?;
        Ok(Self { digest: Some(xxh3_128(&serde_json::to_vec(&texts)?)), texts: Arc::new(texts) })
    }

    /// Tells apart the contents of folders.
    pub fn digest(&self) -> Option<u128> {
        self.digest
    }

    /// The files that are changed, new or missing, beside the embedded ones.
    pub fn edited(&self) -> BTreeSet<&str> {
        if self.digest.is_none() {
            return BTreeSet::new();
        }
        let paths = self.texts.keys().chain(EMBEDDED.keys());
        paths.filter(|&path| self.texts.get(path) != EMBEDDED.get(path)).map(|path| &**path).collect()
    }

    /// The file at `path`, followed by each file that it includes, directly or not. An included file is looked for
    /// under `first` before its own place.
    ///
    /// Conditions are not evaluated, so an unknown include is left for the compiler to judge.
    pub fn with_includes(&self, path: &str, first: &str) -> Result<Vec<File<'_>>> {
        let (path, text) =
            self.texts.get_key_value(path).with_context(|| format!("there is no kernel source {path}"))?;
        let mut files = vec![(&**path, &**text)];
        let mut scanned = 0;
        while let Some(&(_, text)) = files.get(scanned) {
            for path in text.lines().filter_map(included) {
                if files.iter().all(|file| file.0 != path) {
                    let found = self.texts.get(&*format!("{first}{path}")).or_else(|| self.texts.get(path));
                    files.extend(found.map(|text| (path, &**text)));
                }
            }
            scanned += 1;
        }
        Ok(files)
    }
}

fn collect(folder: &Path, prefix: &str, texts: &mut Texts) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        // Editors keep their locks and backups under hidden names.
        if name.starts_with('.') {
            continue;
        }
        if path.is_dir() {
            collect(&path, &format!("{prefix}{name}/"), texts)?;
        } else if name.ends_with(".cu") || name.ends_with(".cuh") {
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            texts.insert(format!("{prefix}{name}").into(), text.trim_start_matches('\u{feff}').to_owned().into());
        }
    }
    Ok(())
}

fn included(line: &str) -> Option<&str> {
    line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?.split('"').nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_are_followed_and_listed_once() {
        let sources = Sources::default();
        let files = sources.with_includes("ptx/mma.cuh", "").unwrap();
        let count = |path| files.iter().filter(|file| file.0 == path).count();
        assert_eq!(files[0].0, "ptx/mma.cuh");
        assert_eq!([count("common/kernel.cuh"), count("ptx/math.cuh"), count("ptx/bulk.cuh")], [1, 1, 0]);
    }

    #[test]
    fn an_unknown_source_is_named() {
        assert!(Sources::default().with_includes("absent.cu", "").unwrap_err().to_string().contains("absent.cu"));
    }
}
