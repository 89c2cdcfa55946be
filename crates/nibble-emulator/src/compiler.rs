//! Builds kernels with the host's C++ compiler and loads them.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use nibble_device::Sources;
use nibble_device::cache::{Recipe, Variant};
use nibble_device::table::Signature;

use crate::abi::Entry;
use crate::stacks::MAX_THREADS;

/// Most variants run for less time than they take to compile. `-O2` doubles that, and makes a model a tenth faster.
const FLAGS: &str = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fno-math-errno -mavx2 -mfma -mf16c \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error -fno-exceptions -fno-rtti -fno-stack-protector \
    -fno-asynchronous-unwind-tables -fcf-protection=none -fvisibility=hidden -fPIC -shared -nostdlib -nostdinc -pipe \
    -Werror=return-type -I.";

pub struct HostKernel {
    pub variant: Variant,
    pub signature: Signature,
    pub entry: Entry,
    /// As last measured.
    pub nanoseconds_per_block: AtomicU64,
    _library: Library,
}

pub struct Compiler {
    /// The program and its first arguments, as in `CXX="ccache g++"`.
    command: Vec<String>,
    version: String,
}

impl Compiler {
    /// `$CXX`, or else `c++`.
    pub fn find() -> Result<Self> {
        Self::new(&env::var("CXX").ok().filter(|name| !name.trim().is_empty()).unwrap_or_else(|| "c++".into()))
    }

    fn new(command: &str) -> Result<Self> {
        let mut compiler = Self { command: command.split_whitespace().map(Into::into).collect(), version: "".into() };
        let advice = || {
            format!(
                "the emulator needs a C++ compiler, but `{command}` does not run. Install g++ 11 or later, or set CXX"
            )
        };
        let output = compiler.command().arg("--version").output().with_context(advice)?;
        ensure!(output.status.success(), advice());
        compiler.version = format!("{command}: {}", String::from_utf8_lossy(&output.stdout));
        Ok(compiler)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        command
    }

    pub fn load(&self, variant: Variant, sources: &Sources, cache_dir: &Path) -> Result<HostKernel> {
        let recipe = Recipe {
            files: sources.with_includes(&variant.source, "host/")?,
            flags: FLAGS.split_whitespace().map(Into::into).chain(variant.macro_flags()).collect(),
            compiler: &self.version,
            variant,
        };
        let binary = recipe.fetch(cache_dir, "so", || self.build(&recipe))?;
        let variant = recipe.variant;
        let library = match binary.path {
            Some(path) => open(&path)?,
            None => {
                let file = tempfile::NamedTempFile::with_prefix("nibble-")?;
                fs::write(&file, binary.bytes)?;
                open(file.path())?
            }
        };
        // SAFETY: `NIBBLE_KERNEL` defines this symbol as a `host::Entry`.
        let entry = unsafe { library.get::<*const Entry>("nibble_entry").map(|symbol| **symbol) };
        let entry = entry.with_context(|| format!("{variant} has no NIBBLE_KERNEL"))?;
        // SAFETY: `NIBBLE_SHARED_BYTES` and `NIBBLE_COOPERATIVE` define these symbols as a `u32`.
        let [shared_bytes, cooperative] = ["nibble_shared_bytes", "nibble_cooperative"]
            .map(|name| unsafe { library.get::<*const u32>(name).map_or(0, |symbol| **symbol) });
        let signature = Signature {
            name: variant.name.clone(),
            params: Some((entry.params_size as usize, entry.params_alignment as usize)),
            max_threads: entry.threads.min(MAX_THREADS as u32),
            shared_bytes,
            cooperative: cooperative != 0,
        };
        Ok(HostKernel { variant, signature, entry, nanoseconds_per_block: u64::MAX.into(), _library: library })
    }

    fn build(&self, recipe: &Recipe) -> Result<Vec<u8>> {
        let folder = tempfile::TempDir::with_prefix("nibble-").context("cannot make a folder to compile in")?;
        for (path, text) in &recipe.files {
            let path = folder.path().join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, text)?;
        }
        let mut command = self.command();
        command.current_dir(&folder).args(&recipe.flags);
        command.args(["-xc++", &recipe.variant.source, "-okernel.so", "-lm", "-lc", "-lgcc"]);
        let output = command.output().with_context(|| format!("cannot run {}", self.command[0]))?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} does not compile for the emulator:\n{log}", recipe.variant);
        Ok(fs::read(folder.path().join("kernel.so"))?)
    }
}

fn open(path: &Path) -> Result<Library> {
    // SAFETY: the file is a kernel of ours, whole by its checksum, and runs nothing when loaded.
    unsafe { Library::new(&std::path::absolute(path)?) }.with_context(|| format!("cannot load {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_compiler_is_named_with_the_cure() {
        let message = Compiler::new("/absent/c++").err().unwrap().to_string();
        assert!(message.contains("`/absent/c++`") && message.contains("set CXX"), "{message}");
    }
}
