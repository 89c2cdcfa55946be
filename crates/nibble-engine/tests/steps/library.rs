//! `gemm=tuned` with a stand-in for cuBLASLt that multiplies fp32 on the host.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nibble_device::blas::{Algorithm, Blas, Matmul, Operands, Strides};
use nibble_device::{Address, Device, Kernel, Launch, Recording};
use nibble_graph::{Attribute, Constant, DataType, Graph, Node, Value, ValueId};

use crate::harness::{Bound, Runner, Tensor};
use crate::spy::Spy;

pub struct HostBlas {
    calls: Mutex<Vec<Matmul>>,
    /// Each timed product's N, with its weights.
    timed: Mutex<Vec<(i64, Vec<Address>)>>,
}

pub static BLAS: HostBlas = HostBlas { calls: Mutex::new(Vec::new()), timed: Mutex::new(Vec::new()) };

impl Blas for HostBlas {
    /// No earlier run of the tests has left a winner for it.
    fn identity(&self) -> String {
        format!("{} {:p}", std::process::id(), self)
    }

    fn candidates(&self, _: &Matmul, _: usize) -> Result<Vec<Algorithm>> {
        Ok(vec![Algorithm::default()])
    }

    fn time(&self, matmul: &Matmul, _: Algorithm, _: &[Address], timed: &[Address]) -> Result<Duration> {
        self.timed.lock().unwrap().push((matmul.n, timed.into()));
        Ok(Duration::from_micros(1))
    }

    fn kernel(&self, matmul: &Matmul, _: Algorithm) -> Kernel {
        let mut calls = self.calls.lock().unwrap();
        calls.push(*matmul);
        Kernel::library_call(calls.iter().position(|call| call == matmul).unwrap())
    }
}

fn read(address: Address, index: i64) -> f32 {
    let mut bytes = [0; 4];
    nibble_emulator::open().unwrap().download(&mut bytes, address + 4 * index as Address).unwrap();
    f32::from_le_bytes(bytes)
}

fn multiply(device: &dyn Device, matmul: Matmul, at: Operands) -> Result<()> {
    let (Matmul { batch, tokens, n, k, x, w, .. }, [alpha, beta]) = (matmul, matmul.factors.map(f32::from_bits));
    for index in 0..batch * tokens * n {
        let element = |address, of: Strides, side, k| {
            let within = if of.k_inner { side * of.outer + k } else { k * of.outer + side };
            read(address, index / (tokens * n) * of.batch + within)
        };
        let sum: f32 = (0..k).map(|k| element(at.x, x, index / n % tokens, k) * element(at.w, w, index % n, k)).sum();
        let y = alpha * sum + if beta == 0.0 { 0.0 } else { beta * read(at.y, index) };
        device.upload(at.y + 4 * index as Address, &y.to_le_bytes())?;
    }
    Ok(())
}

pub fn launch(device: &dyn Device, launches: &[Launch]) -> Result<()> {
    for (index, launch) in launches.iter().enumerate() {
        let Some(call) = launch.kernel.library_index() else {
            device.launch(std::slice::from_ref(launch))?;
            continue;
        };
        assert!(launches[index..].iter().take(2).all(|launch| !launch.overlap), "a library call overlaps");
        let matmul = BLAS.calls.lock().unwrap()[call];
        multiply(device, matmul, Operands::of(launch)?)?;
    }
    Ok(())
}

/// A recording with library calls.
pub struct Listed(pub Vec<Launch>);

impl Recording for Listed {
    fn patch(&mut self, index: usize, launch: &Launch) -> Result<()> {
        nibble_device::table::check_patch(Some((self.0[index].kernel, self.0[index].overlap)), index, launch)?;
        self.0[index] = launch.clone();
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        launch(&*nibble_emulator::open()?, &self.0)
    }
}

/// Small whole numbers, so that sums are exact in any order.
fn numbers(shape: &[usize], seed: usize) -> Vec<u8> {
    let number = |index: usize| ((index + seed) * (index + 3 * seed + 1) % 7) as f32 - 3.0;
    (0..shape.iter().product()).flat_map(|index| number(index).to_le_bytes()).collect()
}

fn input(shape: &[usize], seed: usize) -> Tensor {
    let tensor = Tensor { shape: shape.into(), ..Tensor::new(&[]) };
    nibble_emulator::open().unwrap().upload(tensor.address, &numbers(shape, seed)).unwrap();
    tensor
}

fn value(graph: &mut Graph<'_>) -> ValueId {
    graph.add_intermediate(format!("v{}", graph.values.len()), DataType::F32)
}

fn apply(graph: &mut Graph<'_>, op_type: &str, inputs: &[ValueId]) -> ValueId {
    let output = value(graph);
    graph.nodes.push(Node { version: 14, ..Node::new("", "", op_type, inputs.iter().copied(), [output]) });
    graph.outputs = vec![output];
    output
}

fn runners(graph: impl Fn() -> Graph<'static>) -> [Runner; 2] {
    ["tuned", "invariant"]
        .map(|gemm| Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), graph(), &[("gemm", gemm)]))
}

fn result(runner: &Runner, inputs: &[Tensor], output: &Tensor) -> (Vec<usize>, Vec<f32>) {
    let mut bound = Bound { inputs: inputs.into(), outputs: vec![output.clone()] };
    runner.step(&mut bound).unwrap();
    let shape = bound.outputs.remove(0).shape;
    let elements = (0..shape.iter().product::<usize>()).map(|index| read(output.address, index as i64)).collect();
    (shape, elements)
}

#[test]
fn every_form_of_product_reaches_the_library() {
    let check = |op_type, attributes: &[(&str, Attribute<'static>)], shapes: &[&[usize]]| {
        let [tuned, own] = runners(|| {
            let mut graph = Graph::default();
            let inputs: Vec<_> = shapes.iter().map(|_| value(&mut graph)).collect();
            apply(&mut graph, op_type, &inputs);
            graph.nodes[0].attributes.extend(attributes.iter().map(|(name, value)| (name.to_string(), value.clone())));
            Graph { inputs, ..graph }
        });
        let inputs: Vec<_> = shapes.iter().enumerate().map(|(seed, shape)| input(shape, seed)).collect();
        let [got, expected] = [&tuned, &own].map(|runner| result(runner, &inputs, &Tensor::new(&[])));
        assert_eq!(got, expected, "{shapes:?}");
        let launches = tuned.statistics()["kernels"]["cublaslt_matmul"].as_u64();
        assert_eq!(launches, (!shapes.concat().contains(&0)).then_some(1), "{shapes:?}");
    };
    let pairs: [[&[usize]; 2]; 9] = [
        [&[3, 5], &[5, 4]],
        [&[5], &[5, 4]],
        [&[2, 3, 5], &[5]],
        [&[2, 3, 5], &[1, 1, 5, 4]],
        [&[3, 5], &[2, 5, 4]],
        [&[2, 3, 3, 5], &[2, 3, 5, 4]],
        [&[2, 1, 3, 5], &[3, 5, 4]],
        [&[3, 0], &[0, 4]],
        [&[0, 5], &[5, 4]],
    ];
    pairs.iter().for_each(|shapes| check("MatMul", &[], shapes));
    check("Gemm", &[("transA", Attribute::Int(1)), ("alpha", Attribute::Float(0.5))], &[&[5, 3], &[5, 4], &[4]]);
    check("Gemm", &[("transB", Attribute::Int(1)), ("beta", Attribute::Float(2.0))], &[&[3, 5], &[4, 5], &[3, 1]]);
}

#[test]
fn recordings_follow_a_library_calls_addresses() {
    // y = ((x + x) W1 + x) W2
    let [tuned, own] = runners(|| {
        let mut graph = Graph::default();
        let x = value(&mut graph);
        let mut y = x;
        for seed in 1..3 {
            let constant =
                Some(Constant { dtype: DataType::F32, shape: vec![6, 6], bytes: numbers(&[6, 6], seed).into() });
            let weight =
                graph.add_value(Value { name: format!("w{seed}"), dtype: DataType::F32, shape: None, constant });
            let sum = apply(&mut graph, "Add", &[y, x]);
            y = apply(&mut graph, "MatMul", &[sum, weight]);
        }
        Graph { inputs: vec![x], ..graph }
    });
    let outputs = [Tensor::new(&[]), Tensor::new(&[])];
    for (seed, output) in [0, 0, 0, 1, 1, 0, 1].into_iter().enumerate() {
        let x = [input(&[2, 6], seed)];
        assert_eq!(result(&tuned, &x, &outputs[output]), result(&own, &x, &Tensor::new(&[])), "step {seed}");
    }
    // A new x is patched into the additions, and each output gets its own recording.
    assert_eq!(tuned.counts(["eager_steps", "captures", "replays", "fallbacks", "patches"]), [2, 2, 5, 0, 6]);

    let tuner = &tuned.statistics()["tuner"];
    assert_eq!((&tuner["timed"], &tuner["shapes"][0]["repeats"]), (&1.into(), &20.into()));
    let timed = BLAS.timed.lock().unwrap();
    let [(6, weights)] = &timed[..] else { panic!("only constant weights are timed: {timed:?}") };
    assert!(weights.windows(2).all(|pair| pair[0] != pair[1]));
}
