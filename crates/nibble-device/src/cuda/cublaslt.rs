//! cuBLASLt's C interface. The library is large, so it is loaded only when a session asks for it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::context::{Handle, warn};
use super::search::CUBLASLT;
use crate::blas::{ALIGNMENT, Algorithm, Element, Matmul, Operands, Strides, WORKSPACE_BYTES};

// The values of cublasLt.h, cublas_api.h and library_types.h, which CUDA 12 and 13 share.
const CUDA_R_32F: c_int = 0;
const CUDA_R_16F: c_int = 2;
const CUDA_R_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const DESC_TRANSA: c_int = 3;
const DESC_TRANSB: c_int = 4;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENTS: [c_int; 4] = [5, 6, 7, 8];
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// Any of the library's handles and descriptors.
type Raw = *mut c_void;
type Data = *const c_void;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct HeuristicResult {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

const _: () = assert!(size_of::<HeuristicResult>() == 96);

/// The functions that every kind of descriptor has.
struct Kind {
    set: unsafe extern "C" fn(Raw, c_int, Data, usize) -> c_int,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
}

type Heuristic =
    unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut HeuristicResult, *mut c_int) -> c_int;
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Raw, Raw, *const f32, Data, Raw, Data, Raw, *const f32, Data, Raw, *mut c_void, Raw,
    *const Algorithm, *mut c_void, usize, CUstream,
) -> c_int;

pub struct CublasLt {
    /// As 130002 for 13.0.2.
    pub version: usize,
    status_string: unsafe extern "C" fn(c_int) -> *const c_char,
    create: unsafe extern "C" fn(*mut Raw) -> c_int,
    create_operation: unsafe extern "C" fn(*mut Raw, c_int, c_int) -> c_int,
    create_layout: unsafe extern "C" fn(*mut Raw, c_int, u64, u64, i64) -> c_int,
    create_preference: unsafe extern "C" fn(*mut Raw) -> c_int,
    operation: Kind,
    layout: Kind,
    preference: Kind,
    heuristic: Heuristic,
    multiply: Multiply,
    _library: Library,
}

impl CublasLt {
    /// The process's cuBLASLt: the first found that runs on a `driver` for that major version of CUDA.
    pub fn find(driver: u32) -> Result<&'static Self> {
        static FOUND: OnceLock<CublasLt> = OnceLock::new();
        if let Some(library) = FOUND.get() {
            return Ok(library);
        }
        let library = Self::first_usable(CUBLASLT.candidates(), CUBLASLT.chosen(), driver)?;
        Ok(FOUND.get_or_init(|| library))
    }

    fn first_usable(paths: Vec<PathBuf>, chosen: Option<PathBuf>, driver: u32) -> Result<Self> {
        let (variable, mut refusal) = (CUBLASLT.variable, None);
        for path in paths {
            let shown = path.display();
            let reason = match Self::load(&path).map(|library| (library.version / 10000, library)) {
                Ok((major, library)) if (12..=driver as usize).contains(&major) => return Ok(library),
                Ok((major, _)) => format!("{shown} is for CUDA {major}, and the NVIDIA driver supports CUDA {driver}"),
                Err(error) if path.exists() => format!("{shown} is no usable cuBLASLt: {error:#}"),
                Err(_) => continue,
            };
            refusal.get_or_insert(reason);
        }
        let reason = refusal.unwrap_or_else(|| match chosen {
            Some(path) => format!("no cuBLASLt at {}, where {variable} points", path.display()),
            None => "no cuBLASLt among Python's packages, on the loader's path or in a CUDA toolkit".into(),
        });
        let package = if driver == 12 { "nvidia-cublas-cu12" } else { "'nvidia-cublas==13.*'" };
        bail!("{reason}. Run `pip install {package}`, or set {variable} to a libcublasLt or its folder")
    }

    fn load(path: &Path) -> Result<Self> {
        // SAFETY: the types are those of cublasLt.h, and the library outlives its functions.
        unsafe {
            let library = Library::new(path)?;
            let kind = |name: &str| -> Result<Kind> {
                let set = *library.get(&*format!("cublasLt{name}SetAttribute"))?;
                Ok(Kind { set, destroy: *library.get(&*format!("cublasLt{name}Destroy"))? })
            };
            Ok(Self {
                version: library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?(),
                status_string: *library.get("cublasLtGetStatusString")?,
                create: *library.get("cublasLtCreate")?,
                create_operation: *library.get("cublasLtMatmulDescCreate")?,
                create_layout: *library.get("cublasLtMatrixLayoutCreate")?,
                create_preference: *library.get("cublasLtMatmulPreferenceCreate")?,
                operation: kind("MatmulDesc")?,
                layout: kind("MatrixLayout")?,
                preference: kind("MatmulPreference")?,
                heuristic: *library.get("cublasLtMatmulAlgoGetHeuristic")?,
                multiply: *library.get("cublasLtMatmul")?,
                _library: library,
            })
        }
    }

    /// A handle for the current context. Like the context, it lasts as long as the process.
    pub fn handle(&self) -> Result<Handle<c_void>> {
        let mut raw = null_mut();
        // SAFETY: the pointer is valid.
        self.check(unsafe { (self.create)(&mut raw) }, "cublasLtCreate")?;
        Ok(Handle(raw))
    }

    /// The handle's context is current.
    pub fn candidates(&self, handle: &Handle<c_void>, matmul: &Matmul, most: usize) -> Result<Vec<Algorithm>> {
        let [operation, w, x, y] = self.describe(matmul)?;
        // SAFETY: the pointer is valid.
        let preference = self.descriptor(&self.preference, |raw| unsafe { (self.create_preference)(raw) })?;
        preference.set(PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // The other schemes round partial sums to the type of the output.
        preference.set(PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
        PREF_MIN_ALIGNMENTS.into_iter().try_for_each(|matrix| preference.set(matrix, ALIGNMENT as u32))?;
        let (mut results, mut count) = (vec![HeuristicResult::default(); most], 0);
        let (room, into) = (c_int::try_from(most)?, results.as_mut_ptr());
        // SAFETY: the descriptors are alive, and `results` has the room that is claimed.
        let status = unsafe {
            (self.heuristic)(
                handle.0,
                operation.raw,
                w.raw,
                x.raw,
                y.raw,
                y.raw,
                preference.raw,
                room,
                into,
                &mut count,
            )
        };
        self.check(status, "cublasLtMatmulAlgoGetHeuristic")?;
        Ok(results.iter().take(count as usize).filter(|found| found.state == 0).map(|found| found.algorithm).collect())
    }

    /// The handle's context is current. The stream may be recording.
    pub fn multiply(
        &self,
        handle: &Handle<c_void>,
        matmul: &Matmul,
        algorithm: &Algorithm,
        at: Operands,
        stream: CUstream,
    ) -> Result<()> {
        let [operation, w, x, y] = self.describe(matmul)?;
        let [alpha, beta] = matmul.factors.map(f32::from_bits);
        // SAFETY: the descriptors and factors are read during the call, and the other addresses only on the device.
        #[rustfmt::skip]
        let status = unsafe {
            (self.multiply)(
                handle.0, operation.raw, &alpha, at.w as Data, w.raw, at.x as Data, x.raw, &beta, at.y as Data, y.raw,
                at.y as Raw, y.raw, algorithm, at.workspace as Raw, WORKSPACE_BYTES, stream,
            )
        };
        self.check(status, "cublasLtMatmul")
    }

    /// The operation, and the layouts of W, X and Y. The library's matrices are column-major, so it computes the
    /// transpose of Y, `[n, tokens]`, with W as its A and X as its B.
    fn describe(&self, matmul: &Matmul) -> Result<[Descriptor<'_>; 4]> {
        let Matmul { batch, tokens, n, k, x, w, .. } = *matmul;
        let element = match matmul.element {
            Element::Float16 => CUDA_R_16F,
            Element::Bfloat16 => CUDA_R_16BF,
            Element::Float32 => CUDA_R_32F,
        };
        let layout = |[rows, columns]: [i64; 2], outer: i64, batch_stride: i64| -> Result<Descriptor<'_>> {
            // SAFETY: the pointer is valid.
            let create = |raw| unsafe { (self.create_layout)(raw, element, rows as u64, columns as u64, outer) };
            let layout = self.descriptor(&self.layout, create)?;
            if batch > 1 {
                layout.set(LAYOUT_BATCH_COUNT, i32::try_from(batch)?)?;
                layout.set(LAYOUT_STRIDED_BATCH_OFFSET, batch_stride)?;
            }
            Ok(layout)
        };
        let input = |side, of: Strides| layout(if of.k_inner { [k, side] } else { [side, k] }, of.outer, of.batch);
        // SAFETY: the pointer is valid.
        let create = |raw| unsafe { (self.create_operation)(raw, COMPUTE_32F, CUDA_R_32F) };
        let operation = self.descriptor(&self.operation, create)?;
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        operation.set(DESC_TRANSA, i32::from(w.k_inner))?;
        operation.set(DESC_TRANSB, i32::from(!x.k_inner))?;
        Ok([operation, input(n, w)?, input(tokens, x)?, layout([n, tokens], n, n * tokens)?])
    }

    fn descriptor<'a>(&'a self, kind: &'a Kind, create: impl FnOnce(*mut Raw) -> c_int) -> Result<Descriptor<'a>> {
        let mut raw = null_mut();
        self.check(create(&mut raw), "making a cuBLASLt descriptor")?;
        Ok(Descriptor { library: self, kind, raw })
    }

    fn check(&self, status: c_int, what: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.status_string)(status)) };
        bail!("{what} failed: {} (cuBLAS status {status})", text.to_string_lossy())
    }
}

struct Descriptor<'a> {
    library: &'a CublasLt,
    kind: &'a Kind,
    raw: Raw,
}

impl Descriptor<'_> {
    fn set<T: Copy>(&self, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the descriptor is alive, and the library refuses a size that is not the attribute's.
        let status = unsafe { (self.kind.set)(self.raw, attribute, (&raw const value).cast(), size_of::<T>()) };
        self.library.check(status, "setting a cuBLASLt attribute")
    }
}

impl Drop for Descriptor<'_> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and queued work does not refer to it.
        warn(self.library.check(unsafe { (self.kind.destroy)(self.raw) }, "destroying a cuBLASLt descriptor"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_unusable_library_names_the_cure() {
        let error = |path: &Path, driver| {
            CublasLt::first_usable(vec![path.into()], None, driver).map(drop).unwrap_err().to_string()
        };
        let missing = error(Path::new("/no/such/libcublasLt.so.13"), 13);
        assert!(missing.starts_with("no cuBLASLt") && missing.contains("pip install 'nvidia-cublas==13.*'"));
        let unusable = error(tempfile::NamedTempFile::new().unwrap().path(), 12);
        assert!(unusable.contains("is no usable cuBLASLt") && unusable.contains("nvidia-cublas-cu12"));
    }
}
