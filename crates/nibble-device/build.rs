//! Embeds every file below `kernels/`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
            files.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Relative, so that a `target/` that was copied from another checkout watches this one's kernels.
    const KERNELS: &str = "../../kernels";
    println!("cargo::rerun-if-changed={KERNELS}");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join(KERNELS).canonicalize()?;
    let mut files = Vec::new();
    collect(&root, &mut files)?;
    files.sort();
    let mut table = String::from("&[\n");
    for file in files {
        writeln!(table, "    ({:?}, include_str!({file:?})),", file.strip_prefix(&root)?)?;
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("sources.rs"), table + "]")?;
    Ok(())
}
