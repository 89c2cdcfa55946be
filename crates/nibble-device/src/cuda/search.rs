//! Where NVRTC and cuBLASLt may be.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// One of NVIDIA's libraries.
pub struct Sought {
    pub variable: &'static str,
    names: [&'static str; 2],
    /// Where its wheel for CUDA 12 puts it. Those for CUDA 13 share one folder.
    wheel_folder: &'static str,
}

pub const NVRTC: Sought = Sought {
    variable: "NVRTC_DYLIB_PATH",
    names: ["libnvrtc.so.13", "libnvrtc.so.12"],
    wheel_folder: "nvidia/cuda_nvrtc/lib",
};
pub const CUBLASLT: Sought = Sought {
    variable: "CUBLASLT_DYLIB_PATH",
    names: ["libcublasLt.so.13", "libcublasLt.so.12"],
    wheel_folder: "nvidia/cublas/lib",
};

impl Sought {
    /// What the user has chosen, which then is the only place to look.
    pub fn chosen(&self) -> Option<PathBuf> {
        variable(self.variable)
    }

    /// Libraries to try, best first. A bare name leaves the search to the loader.
    pub fn candidates(&self) -> Vec<PathBuf> {
        if let Some(path) = self.chosen() {
            return if path.is_dir() { self.libraries_in([path]) } else { vec![path] };
        }
        let mut sites = sites_in_maps(&String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()));
        sites.extend(variable("PYTHONPATH").iter().flat_map(env::split_paths).filter(|site| site.is_absolute()));
        let python = env::current_exe().ok().filter(|program| has_prefix(program, "python"));
        let python_prefix = python.and_then(|program| Some(program.parent()?.parent()?.to_owned()));
        for prefix in [variable("VIRTUAL_ENV"), python_prefix].into_iter().flatten() {
            sites.extend(entries(&prefix.join("lib"), "python").into_iter().map(|folder| folder.join("site-packages")));
        }
        let wheels = sites.iter().flat_map(|site| ["nvidia/cu13/lib", self.wheel_folder].map(|sub| site.join(sub)));
        let toolkits = variable("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
        let toolkits = toolkits.flat_map(|root| ["lib64", "lib"].map(|sub| root.join(sub)));
        let mut candidates = Vec::new();
        for path in
            [self.libraries_in(wheels), self.names.map(PathBuf::from).into(), self.libraries_in(toolkits)].concat()
        {
            if !candidates.contains(&path) {
                candidates.push(path);
            }
        }
        candidates
    }

    fn libraries_in(&self, folders: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
        folders
            .into_iter()
            .flat_map(|folder| self.names.map(|name| folder.join(name)))
            .filter(|path| path.exists())
            .collect()
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The package folders from which this process has loaded libraries, those with ONNX Runtime or this plugin first.
fn sites_in_maps(maps: &str) -> Vec<PathBuf> {
    let mut files: Vec<&str> = maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).collect();
    files.sort_by_key(|file| !file.contains("onnxruntime"));
    let is_site = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    let mut sites: Vec<_> = files.iter().filter_map(|file| Path::new(file).ancestors().find(is_site)).collect();
    sites.dedup();
    sites.into_iter().map(Path::to_owned).collect()
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| has_prefix(path, prefix)).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_of_onnx_runtime_comes_first() {
        let maps = "7f00-7f10 r--p 0 08:01 1    /usr/lib/python3/dist-packages/yaml/_yaml.so\n\
                    7f10-7f20 rw-p 0 00:00 0    [heap]\n\
                    7f20-7f30 r--p 0 08:01 2    /my env/lib/python3.12/site-packages/onnxruntime/capi/a.so\n\
                    7f30-7f40 r-xp 0 08:01 2    /my env/lib/python3.12/site-packages/onnxruntime/capi/a.so\n\
                    7f40-7f50 r-xp 0 08:01 3    /usr/lib/libc.so.6";
        let expected = ["/my env/lib/python3.12/site-packages", "/usr/lib/python3/dist-packages"];
        assert_eq!(sites_in_maps(maps), expected.map(PathBuf::from));
    }
}
