//! Hugging Face's client may leave a blob as a symbolic link into a store that repositories share. ONNX Runtime refuses
//! weights that resolve to another folder than their graph, so such a blob becomes a hard link to its file.

use std::path::Path;
use std::{fs, io};

/// Mends the files beside a model's graph, and warns of those that it cannot. Nothing outside such a cache changes.
pub fn unshare(graph: &Path) {
    for entry in graph.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten() {
        if let Err(error) = unshare_file(&entry.path()) {
            let file = entry.file_name();
            eprintln!(
                "warning: ONNX Runtime may refuse {} ({error}); download it with HF_HUB_DISABLE_SHARED_BLOBS=1",
                file.display()
            );
        }
    }
}

fn unshare_file(link: &Path) -> io::Result<()> {
    let Ok(blob) = link.read_link().map(|target| link.with_file_name(target)) else { return Ok(()) };
    if let Some(blobs) = blob.parent().filter(|folder| folder.ends_with("blobs") && blob.is_symlink()) {
        let shared = blob.canonicalize()?;
        tempfile::Builder::new().make_in(blobs, |new| fs::hard_link(&shared, new))?.persist(&blob)?;
    }
    Ok(())
}
