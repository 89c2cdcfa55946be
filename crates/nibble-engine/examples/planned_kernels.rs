//! Lists the kernel variants that a model takes on an H100, without a GPU and without running anything.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, bail};
use nibble_device::cache::Variant;
use nibble_device::{
    Address, Device, DeviceInfo, Kernel, KernelOrigin, KernelSpec, Launch, MappedMemory, Recording, TensorMap,
};
use nibble_engine::{Arguments, Host, Options, RunMode, Session};
use nibble_onnx::OnnxFile;

const USAGE: &str = "usage: planned_kernels MODEL.onnx [OPTION=VALUE]... < STEPS.json

STEPS.json is a list of steps, each as {input: shape}. The output is a list for compile_kernels.";

/// A device that notes what it is asked to compile. Its memory is only addresses, and its launches do nothing.
struct Listener {
    info: DeviceInfo,
    next_address: AtomicU64,
    variants: Mutex<Vec<Variant>>,
}

struct Words(Vec<AtomicI64>);

impl MappedMemory for Words {
    fn address(&self) -> Address {
        0
    }
    fn words(&self) -> &[AtomicI64] {
        &self.0
    }
}

impl Device for Listener {
    fn compile(&self, specs: &[&KernelSpec], arch: u32, _: &KernelOrigin) -> Result<Vec<Kernel>> {
        let mut variants = self.variants.lock().expect("no holder panics");
        let mut handle = |variant: Variant| {
            variants.iter().position(|known| *known == variant).unwrap_or_else(|| {
                variants.push(variant);
                variants.len() - 1
            })
        };
        Ok(specs.iter().map(|spec| Kernel(handle(Variant::new(spec, arch)))).collect())
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }
    fn allocate(&self, bytes: usize) -> Result<Address> {
        Ok(self.next_address.fetch_add((bytes as u64 + 1).next_multiple_of(256), Ordering::Relaxed))
    }
    fn allocate_mapped(&self, words: usize) -> Result<Box<dyn MappedMemory>> {
        Ok(Box::new(Words((0..words).map(|_| AtomicI64::new(0)).collect())))
    }
    fn download(&self, _: &mut [u8], _: Address) -> Result<()> {
        bail!("a shape depends on an input's elements, and the steps give only shapes")
    }
    fn record(&self, _: &[Launch]) -> Result<Box<dyn Recording>> {
        bail!("nothing is recorded here")
    }
    fn launch_timed(&self, _: &[Launch]) -> Result<Vec<Duration>> {
        bail!("nothing is timed here")
    }
    fn encode_tensor_map(&self, _: Address, _: &TensorMap) -> Result<[u8; 128]> {
        Ok([0; 128])
    }
    fn free(&self, _: Address) -> Result<()> {
        Ok(())
    }
    fn upload(&self, _: Address, _: &[u8]) -> Result<()> {
        Ok(())
    }
    fn copy(&self, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn zero(&self, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn launch(&self, _: &[Launch]) -> Result<()> {
        Ok(())
    }
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

/// The inputs' shapes in the graph's order. Every tensor gets memory of its own.
struct Step<'a>(Vec<&'a Vec<usize>>);

impl Step<'_> {
    /// A terabyte each, far above what the device hands out.
    fn address(tensor: usize) -> Address {
        (1 << 56) + ((tensor as Address) << 40)
    }
}

impl Arguments for Step<'_> {
    fn input(&mut self, index: usize) -> Result<(&[usize], Address)> {
        Ok((self.0[index], Self::address(index)))
    }
    fn output(&mut self, index: usize, _: &[usize]) -> Result<Address> {
        Ok(Self::address(self.0.len() + index))
    }
}

fn main() -> Result<()> {
    let mut words = env::args().skip(1);
    let file = OnnxFile::open(Path::new(&words.next().context(USAGE)?))?;
    let pair = |word: String| word.split_once('=').map(|(key, value)| (key.into(), value.into())).context(USAGE);
    let given = words.map(pair).collect::<Result<Vec<_>>>()?;
    let steps: Vec<HashMap<String, Vec<usize>>> = serde_json::from_reader(io::stdin()).context(USAGE)?;

    let info = DeviceInfo {
        name: "H100".into(),
        driver: "none".into(),
        arch: 90,
        multiprocessors: 132,
        shared_per_block: 227 << 10,
        shared_per_multiprocessor: 228 << 10,
        memory_bytes_per_ns: 3352,
        warpgroup_mma: true,
        cluster_stores: true,
        cooperates: true,
    };
    let options = Options::parse(info.arch, &given, &[])?.0;
    let device = Arc::new(Listener { info, next_address: AtomicU64::new(256), variants: Mutex::default() });
    let host = Host { version: "none".into(), warn: Box::new(|warning| eprintln!("{warning}")) };
    let session = Session::new(device.clone(), options, host)?;
    let graph = file.graph()?;
    let names: Vec<_> = graph.inputs.iter().map(|&id| graph[id].name.clone()).collect();
    let program = session.load(graph)?;
    for shapes in &steps {
        let shape = |name| shapes.get(name).with_context(|| format!("a step gives no shape for {name}"));
        let mut step = Step(names.iter().map(shape).collect::<Result<_>>()?);
        session.run(program, &mut step, RunMode { graphs: false, synchronize: true })?;
    }
    println!("{}", serde_json::to_string(&*device.variants.lock().expect("no holder panics"))?);
    Ok(())
}
