//! NVIDIA's run-time compiler. It is loaded here, as cudarc cannot load it from a given path.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fmt, fs, ptr};

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

use super::driver::Version;
use super::search::NVRTC;
use crate::Sources;
use crate::cache::{Recipe, Variant};

type Program = *mut c_void;
type Text = *const c_char;
/// The functions that give the size and the bytes of something that a program holds.
type Reader = (unsafe extern "C" fn(Program, *mut usize) -> c_int, unsafe extern "C" fn(Program, *mut u8) -> c_int);

/// Older ones make most `wgmma` instructions wait for the one ahead.
const RECOMMENDED: Version = Version { major: 12, minor: 9 };

pub struct Nvrtc {
    path: PathBuf,
    pub(super) version: Version,
    /// Tells builds of one version apart.
    identity: String,
    archs: Vec<c_int>,
    error_string: unsafe extern "C" fn(c_int) -> Text,
    create: unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: Reader,
    cubin: Reader,
    _libraries: (Library, Option<Library>),
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's count of registers and spills.
    pub log: String,
}

/// How to get an NVRTC that suits a driver for this major version of CUDA.
pub fn cure(driver: Option<u32>) -> String {
    let package = if driver == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "'nvidia-cuda-nvrtc==13.*'" };
    format!("Run `pip install --upgrade {package}`, or set {} to a libnvrtc or its folder", NVRTC.variable)
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "NVRTC {} ({})", self.version, self.path.display())
    }
}

impl Nvrtc {
    /// The process's NVRTC: the first found whose output runs on a `driver` for that major version of CUDA. One
    /// with a [`Self::shortcoming`] is taken only if there is no other.
    pub fn find(driver: Option<u32>) -> Result<&'static Self> {
        static FOUND: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = FOUND.get() {
            return Ok(nvrtc);
        }
        let (mut refusal, mut outdated) = (None, None);
        for path in NVRTC.candidates() {
            let reason = match (Self::load(&path), driver) {
                (Ok(nvrtc), Some(major)) if nvrtc.version.major > major => {
                    format!("{nvrtc} is newer than the NVIDIA driver, which supports CUDA {major}")
                }
                (Ok(nvrtc), _) if nvrtc.version.major < 12 => format!("{nvrtc} is too old; Nibble needs 12 or later"),
                (Ok(nvrtc), _) if nvrtc.version < RECOMMENDED => {
                    outdated.get_or_insert(nvrtc);
                    continue;
                }
                (Ok(nvrtc), _) => return Ok(FOUND.get_or_init(|| nvrtc)),
                (Err(error), _) if path.exists() => format!("{} is no usable NVRTC: {error:#}", path.display()),
                (Err(_), _) => continue,
            };
            refusal.get_or_insert(reason);
        }
        if let Some(nvrtc) = outdated {
            return Ok(FOUND.get_or_init(|| nvrtc));
        }
        let reason = refusal.unwrap_or_else(|| match NVRTC.chosen() {
            Some(path) => format!("no NVRTC at {}, where {} points", path.display(), NVRTC.variable),
            None => {
                "no NVRTC: libnvrtc is not among Python's packages, on the loader's path or in a CUDA toolkit".into()
            }
        });
        bail!("{reason}. {}", cure(driver))
    }

    fn load(path: &Path) -> Result<Self> {
        type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the types are those of nvrtc.h, the pointers are valid, and the libraries outlive the functions.
        unsafe {
            let library = Library::new(path)?;
            let version = library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?;
            ensure!(version(&mut major, &mut minor) == 0, "nvrtcVersion failed");
            ensure!(library.get::<Query>("nvrtcGetNumSupportedArchs")?(&mut count) == 0, "it lists no architectures");
            let mut archs = vec![0; count as usize];
            ensure!(
                library.get::<Query>("nvrtcGetSupportedArchs")?(archs.as_mut_ptr()) == 0,
                "it lists no architectures"
            );
            // NVRTC opens this by name, which finds a wheel's copy only if that is loaded already.
            let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
            let builtins = builtins.exists().then(|| Library::new(&builtins)).transpose()?;
            let version = Version { major: major as u32, minor: minor as u32 };
            Ok(Self {
                path: path.into(),
                version,
                identity: format!("NVRTC {version}, {:?} bytes", fs::metadata(path).map(|file| file.len()).ok()),
                archs,
                error_string: *library.get("nvrtcGetErrorString")?,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: (library, builtins),
            })
        }
    }

    /// What is wrong with it though it works, and the remedy.
    pub fn shortcoming(&self) -> Option<String> {
        (self.version < RECOMMENDED).then(|| {
            let remedy = cure(Some(self.version.major));
            format!("{self} is older than {RECOMMENDED}, and its kernels for prompts are slower on Hopper. {remedy}")
        })
    }

    pub fn supports(&self, sm: u32) -> bool {
        self.archs.contains(&(sm as c_int))
    }

    /// The compiler's name for a GPU. Hopper's `wgmma` needs the suffix.
    pub fn target(sm: u32) -> String {
        format!("sm_{sm}{}", if sm == 90 { "a" } else { "" })
    }

    /// Compiles a variant for a GPU, without the cache.
    pub fn compile(&self, variant: Variant, sm: u32) -> Result<Compiled> {
        self.build(&self.recipe(variant, sm, &Sources::default())?)
    }

    /// The CUBIN of a variant, by way of the cache in `folder`.
    pub(super) fn fetch(&self, variant: Variant, sm: u32, sources: &Sources, folder: &Path) -> Result<Vec<u8>> {
        let recipe = self.recipe(variant, sm, sources)?;
        Ok(recipe.fetch(folder, "cubin", || Ok(self.build(&recipe)?.cubin))?.bytes)
    }

    fn recipe<'a>(&'a self, variant: Variant, sm: u32, sources: &'a Sources) -> Result<Recipe<'a>> {
        let mut flags = vec![format!("--gpu-architecture={}", Self::target(sm))];
        flags.extend(["--std=c++17", "--fmad=false", "-default-device", "--ptxas-options=-v"].map(String::from));
        flags.extend(variant.macro_flags());
        Ok(Recipe { files: sources.with_includes(&variant.source, "")?, variant, flags, compiler: &self.identity })
    }

    fn build(&self, recipe: &Recipe) -> Result<Compiled> {
        let (_names, names) = c_strings(recipe.files.iter().map(|file| file.0))?;
        let (_texts, texts) = c_strings(recipe.files.iter().map(|file| file.1))?;
        let (_flags, flags) = c_strings(recipe.flags.iter().map(String::as_str))?;
        let (mut program, headers) = (ptr::null_mut(), names.len() as c_int - 1);
        // SAFETY: the strings outlive the program, which is destroyed last, and the counts are those of the lists.
        unsafe {
            self.check((self.create)(
                &mut program,
                texts[0],
                names[0],
                headers,
                texts[1..].as_ptr(),
                names[1..].as_ptr(),
            ))?;
            let status = self.check((self.compile)(program, flags.len() as c_int, flags.as_ptr()));
            let (log, cubin) = (self.read(program, self.log), status.and_then(|()| self.read(program, self.cubin)));
            self.check((self.destroy)(&mut program))?;
            let log = String::from_utf8_lossy(&log?).trim_end_matches(['\0', '\n']).to_owned();
            let cubin = cubin.with_context(|| format!("{} does not compile with {self}:\n{log}", recipe.variant))?;
            Ok(Compiled { cubin, log })
        }
    }

    /// # Safety
    /// `program` is alive.
    unsafe fn read(&self, program: Program, (size, contents): Reader) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            self.check(size(program, &mut length))?;
            let mut bytes = vec![0; length];
            self.check(contents(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: NVRTC has a static string for any status.
        ensure!(status == 0, "{}", unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy());
        Ok(())
    }
}

/// Strings for C, and pointers that are valid while they live.
fn c_strings<'a>(strings: impl Iterator<Item = &'a str>) -> Result<(Vec<CString>, Vec<Text>)> {
    let owned = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers = owned.iter().map(|string| string.as_ptr()).collect();
    Ok((owned, pointers))
}
