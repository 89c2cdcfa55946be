//! The fp32 twin: the same weights in a form that ONNX Runtime's CPU provider runs, and runs at full precision.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use prost::Message;

use super::OnnxFile;
use super::proto::{Attribute, Entry, Graph, Node, Tensor};
use crate::DataType;

const DATA_FILE: &str = "twin.data";
/// Smaller tensors stay in the model file, where shape inference can read them.
const INLINE_BYTES: usize = 1024;
const ALIGNMENT: usize = 4096;
/// GroupQueryAttention's input for the norm of Q. That of K follows it.
const Q_NORM_SLOT: usize = 14;

impl OnnxFile {
    /// Writes the twin to `path`, and its weights beside it. In the twin, fp16 and bf16 are fp32, `accuracy_level` is
    /// cleared, and the Q and K norms of attention are separate nodes.
    pub fn write_fp32_twin(&self, path: &Path) -> Result<()> {
        let mut model = self.model.clone();
        model.for_each_node(&mut widen_attributes)?;
        model.for_each_graph(&mut |graph| {
            let infos = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
            for tensor_type in infos.filter_map(|info| info.kind.as_mut()?.tensor.as_mut()) {
                tensor_type.elem_type = widened(tensor_type.elem_type);
            }
            separate_attention_norms(graph)
        })?;

        let cannot_write = || format!("cannot write the fp32 twin {}", path.display());
        let mut data = BufWriter::new(File::create(path.with_file_name(DATA_FILE)).with_context(cannot_write)?);
        let mut written = 0;
        model.for_each_tensor(&mut |tensor| {
            *tensor = self.widen_tensor(tensor, &mut data, &mut written).with_context(cannot_write)?;
            Ok(())
        })?;
        data.flush().and_then(|()| fs::write(path, model.encode_to_vec())).with_context(cannot_write)
    }

    fn widen_tensor(&self, tensor: &Tensor, data: &mut impl Write, written: &mut usize) -> Result<Tensor> {
        let data_type = widened(tensor.data_type);
        if data_type == tensor.data_type && tensor.data_location != Tensor::EXTERNAL {
            return Ok(tensor.clone());
        }
        let constant = self.constant(tensor)?;
        let halves = constant.bytes.as_chunks().0.iter();
        let bytes: Cow<'_, [u8]> = match constant.dtype {
            DataType::F16 => halves.flat_map(|half| f16::from_le_bytes(*half).to_f32().to_le_bytes()).collect(),
            DataType::BF16 => halves.flat_map(|half| bf16::from_le_bytes(*half).to_f32().to_le_bytes()).collect(),
            _ => Cow::Borrowed(&constant.bytes),
        };

        let mut twin = Tensor { name: tensor.name.clone(), dims: tensor.dims.clone(), data_type, ..Tensor::default() };
        if bytes.len() <= INLINE_BYTES {
            twin.raw_data = Some(bytes.into_owned().into());
            return Ok(twin);
        }
        let offset = written.next_multiple_of(ALIGNMENT);
        data.write_all(&[0; ALIGNMENT][..offset - *written])?;
        data.write_all(&bytes)?;
        *written = offset + bytes.len();
        let place =
            [("location", DATA_FILE.into()), ("offset", offset.to_string()), ("length", bytes.len().to_string())];
        twin.external_data = place.map(|(key, value)| Entry { key: key.into(), value }).into();
        twin.data_location = Tensor::EXTERNAL;
        Ok(twin)
    }
}

fn widened(onnx_type: i32) -> i32 {
    if DataType::from_onnx(onnx_type).is_half() { DataType::F32.to_onnx() } else { onnx_type }
}

fn widen_attributes(node: &mut Node) -> Result<()> {
    ensure!(
        node.attribute("weight_prepacked").is_none_or(|attribute| attribute.i() == 0),
        "node {} has prepacked weights, which the CPU provider misreads; export the model again without \
         matmulnbits_weights_prepacked",
        node.name
    );
    node.attribute.retain(|attribute| attribute.name != "accuracy_level");
    for attribute in &mut node.attribute {
        if matches!(attribute.name.as_str(), "to" | "dtype" | "output_dtype" | "stash_type") {
            attribute.i = attribute.i.map(|onnx_type| widened(onnx_type as i32).into());
        }
    }
    Ok(())
}

fn separate_attention_norms(graph: &mut Graph) -> Result<()> {
    let in_nodes = graph.node.iter().filter(|node| node.op_type == "Constant");
    let in_nodes = in_nodes.filter_map(|node| Some((node.output.first()?, node.attribute("value")?.t.as_ref()?)));
    let constants = graph.initializer.iter().map(|tensor| (&tensor.name, tensor)).chain(in_nodes);
    let widths: HashMap<String, i64> =
        constants.filter_map(|(name, t)| Some((name.clone(), *t.dims.last()?))).collect();

    for mut node in std::mem::take(&mut graph.node) {
        let gain = node.input.get(Q_NORM_SLOT).filter(|name| !name.is_empty());
        if let (Some(gain), "GroupQueryAttention") = (gain, node.op_type.as_str()) {
            let head_size = *widths.get(gain).with_context(|| format!("the norm weight {gain} is not a constant"))?;
            add_norms(graph, &mut node, head_size).with_context(|| format!("node {}", node.name))?;
        }
        graph.node.push(node);
    }
    Ok(())
}

/// Appends the nodes that normalise Q and K to `graph`, and makes `attention` read their results.
fn add_norms(graph: &mut Graph, attention: &mut Node, head_size: i64) -> Result<()> {
    let width = |name| Some(attention.attribute(name)?.i() * head_size);
    let (q_width, kv_width) = width("num_heads").zip(width("kv_num_heads")).context("a head count is missing")?;
    let epsilon = attention.attribute("qk_norm_epsilon").map_or(1e-6, Attribute::f);
    attention.attribute.retain(|attribute| attribute.name != "qk_norm_epsilon");
    let gains = attention.input.split_off(Q_NORM_SLOT);
    ensure!(gains.len() == 2 && !gains[1].is_empty(), "it has a norm weight for Q but none for K");

    let prefix = format!("{}/twin", attention.output.first().context("it has no output")?);
    let mut builder = Builder { graph, prefix };
    if attention.input[1].is_empty() {
        let inputs = [attention.input[0].clone(), builder.integers(&[q_width, kv_width, kv_width])];
        attention.input[..3].clone_from_slice(&builder.node::<3>("Split", inputs, [Attribute::int("axis", -1)]));
    }
    for (slot, (gain, width)) in gains.into_iter().zip([q_width, kv_width]).enumerate() {
        let heads = builder.reshape(attention.input[slot].clone(), head_size);
        let attributes = [Attribute::int("axis", -1), Attribute::float("epsilon", epsilon)];
        let [normed] = builder.node("SimplifiedLayerNormalization", [heads, gain], attributes);
        attention.input[slot] = builder.reshape(normed, width);
    }
    Ok(())
}

struct Builder<'g> {
    graph: &'g mut Graph,
    prefix: String,
}

impl Builder<'_> {
    fn integers(&mut self, elements: &[i64]) -> String {
        let name = format!("{}/integers{}", self.prefix, self.graph.initializer.len());
        self.graph.initializer.push(Tensor {
            name: name.clone(),
            dims: vec![elements.len() as i64],
            data_type: DataType::I64.to_onnx(),
            int64_data: elements.to_vec(),
            ..Tensor::default()
        });
        name
    }

    fn node<const OUTPUTS: usize>(
        &mut self,
        op_type: &str,
        inputs: [String; 2],
        attributes: impl Into<Vec<Attribute>>,
    ) -> [String; OUTPUTS] {
        let name = format!("{}/{op_type}{}", self.prefix, self.graph.node.len());
        let outputs = std::array::from_fn(|slot| format!("{name}/output{slot}"));
        let (input, output, attribute) = (inputs.into(), outputs.to_vec(), attributes.into());
        self.graph.node.push(Node { name, op_type: op_type.into(), input, output, attribute, ..Node::default() });
        outputs
    }

    /// To `[batch, -1, width]`.
    fn reshape(&mut self, input: String, width: i64) -> String {
        let inputs = [input, self.integers(&[0, -1, width])];
        let [output] = self.node("Reshape", inputs, []);
        output
    }
}
