//! The files below `kernels/`, embedded at build time. Paths and includes are relative to that folder.

use anyhow::{Context, Result};

/// A path and the text of its file.
pub type File = (&'static str, &'static str);

static FILES: &[File] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

pub fn all() -> &'static [File] {
    FILES
}

pub fn get(path: &str) -> Option<&'static str> {
    FILES.iter().find(|file| file.0 == path).map(|file| file.1)
}

/// The file at `path`, followed by each file that it includes, directly or not, as `find` gives them.
///
/// Conditions are not evaluated, so an include that `find` does not know is left for the compiler to judge.
pub fn with_includes(path: &str, find: impl Fn(&str) -> Option<&'static str>) -> Result<Vec<File>> {
    let source = FILES.iter().find(|file| file.0 == path);
    let mut files = vec![*source.with_context(|| format!("there is no kernel source {path}"))?];
    let mut scanned = 0;
    while let Some(&(_, text)) = files.get(scanned) {
        for path in text.lines().filter_map(included) {
            if files.iter().all(|file| file.0 != path) {
                files.extend(find(path).map(|text| (path, text)));
            }
        }
        scanned += 1;
    }
    Ok(files)
}

fn included(line: &str) -> Option<&str> {
    line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?.split('"').nth(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_are_followed_and_listed_once() {
        let files = with_includes("ptx/mma.cuh", get).unwrap();
        let count = |path| files.iter().filter(|file| file.0 == path).count();
        assert_eq!(files[0].0, "ptx/mma.cuh");
        assert_eq!([count("common/kernel.cuh"), count("ptx/math.cuh"), count("ptx/bulk.cuh")], [1, 1, 0]);
    }

    #[test]
    fn an_unknown_source_is_named() {
        assert!(with_includes("absent.cu", get).unwrap_err().to_string().contains("absent.cu"));
    }
}
