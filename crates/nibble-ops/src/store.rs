//! The weight store: owns every constant on the device, and holds equal contents once.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use nibble_device::{Address, Device, Kernel, KernelOrigin, KernelSpec, Memory};
use nibble_graph::{Constant, DataType, Graph, Linear, ValueId};

use crate::ahead::CompileAhead;
use crate::linear::{Packed, pack, same_weights};
use crate::{Buffer, Call, Place, Target, Tensor, published};

/// The host keeps the elements of integer constants up to this size, for shape arithmetic.
const MOST_KNOWN: usize = 1024;

/// The packed matrices in the order in which a step multiplies by them. Set once loading has finished.
pub(crate) type Sequence = Arc<OnceLock<Vec<Packed>>>;

pub struct WeightStore {
    device: Arc<dyn Device>,
    target: Target,
    origin: KernelOrigin,
    allocations: Vec<Arc<Memory>>,
    /// Other stores' allocations that stand in for its own, if it may have any.
    borrowed: Option<Vec<Arc<Memory>>>,
    /// Both by [`fingerprint`].
    plain: HashMap<u64, Vec<(ValueId, Address)>>,
    packed: HashMap<u64, Vec<(Linear, Packed)>>,
    in_order: Vec<Packed>,
    sequence: Sequence,
    /// Where weights wait, in ONNX's layout, to be repacked; with its size.
    staging: Option<(Address, usize)>,
    /// Kept here, since the device would make the store wait for what compiles ahead.
    repacking: HashMap<KernelSpec, Kernel>,
    ahead: CompileAhead,
}

impl WeightStore {
    /// If it `shares`, it keeps no copy of a constant or a matrix that another store has on the device.
    pub fn new(device: Arc<dyn Device>, target: Target, origin: KernelOrigin, shares: bool) -> Self {
        Self {
            device,
            target,
            origin,
            allocations: Vec::new(),
            borrowed: shares.then(Vec::new),
            plain: HashMap::new(),
            packed: HashMap::new(),
            in_order: Vec::new(),
            sequence: Sequence::default(),
            staging: None,
            repacking: HashMap::new(),
            ahead: CompileAhead::default(),
        }
    }

    /// The device memory that the weights take, without those that it has borrowed.
    pub fn bytes(&self) -> usize {
        self.allocations.iter().map(|allocation| allocation.bytes).sum()
    }

    /// A constant on the device, as it is.
    pub fn plain(&mut self, graph: &Graph<'_>, id: ValueId) -> Result<Tensor> {
        let constant = constant(graph, id)?;
        let same =
            |other: ValueId| other == id || graph[other].constant.as_ref().is_some_and(|c| c.bytes == constant.bytes);
        let key = fingerprint(&constant.bytes);
        let address = match self.plain.get(&key).into_iter().flatten().find(|(other, _)| same(*other)) {
            Some(&(_, address)) => address,
            None => {
                let address = self.upload(&constant.bytes)?;
                let address = self.share(address)?;
                self.plain.entry(key).or_default().push((id, address));
                address
            }
        };
        let tensor = Tensor::new(constant.dtype, &constant.shape, Buffer::Constant(address).into());
        let known = if tensor.count() <= MOST_KNOWN { integers(constant) } else { None };
        Ok(Tensor { known, ..tensor })
    }

    /// Waits for the uploads. After this the graph's constants may go away.
    pub fn finish(&mut self) -> Result<()> {
        self.sequence.get_or_init(|| std::mem::take(&mut self.in_order));
        self.ahead.finish()?;
        self.release_staging()?;
        self.device.trim()?;
        self.device.synchronize().inspect(|()| published::publish(&self.allocations))
    }

    /// The weights of `linear`, whose activations are of `dtype`, in the packed layout.
    pub(crate) fn packed(&mut self, graph: &Graph<'_>, linear: &Linear, dtype: DataType) -> Result<Packed> {
        let same =
            |(other, packed): &&(Linear, Packed)| packed.layout.dtype == dtype && same_weights(graph, other, linear);
        let key = fingerprint(&constant(graph, linear.parts[0].weight)?.bytes);
        if let Some((_, packed)) = self.packed.get(&key).into_iter().flatten().find(same) {
            return Ok(*packed);
        }
        let mut packed = pack(self, graph, linear, dtype)?;
        packed.address = self.share(packed.address)?;
        self.packed.entry(key).or_default().push((linear.clone(), packed));
        Ok(packed)
    }

    /// Notes that a step multiplies by `packed` next, and returns its position in the sequence.
    pub(crate) fn enlist(&mut self, packed: Packed) -> (Sequence, usize) {
        self.in_order.push(packed);
        (self.sequence.clone(), self.in_order.len() - 1)
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    /// Notes a kernel that a decode step will need.
    pub(crate) fn expect(&mut self, spec: KernelSpec) {
        self.ahead.expect(spec, &self.device, self.target.arch, &self.origin);
    }

    pub(crate) fn upload(&mut self, bytes: &[u8]) -> Result<Address> {
        let address = self.allocate(bytes.len())?;
        self.device.upload(address, bytes)?;
        Ok(address)
    }

    pub(crate) fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let address = self.allocate(bytes)?;
        self.device.zero(address, bytes)?;
        Ok(address)
    }

    /// Uploads arrays for the next launch to read. An empty one gets no place.
    pub(crate) fn stage<const N: usize>(&mut self, arrays: [&[u8]; N]) -> Result<[Option<Place>; N]> {
        let room = |array: &[u8]| array.len().next_multiple_of(256);
        let needed = arrays.iter().map(|array| room(array)).sum();
        let mut next = match self.staging {
            Some((address, size)) if size >= needed => address,
            _ => {
                self.release_staging()?;
                self.staging.insert((self.device.allocate(needed)?, needed)).0
            }
        };
        let mut places = [None; N];
        for (place, array) in places.iter_mut().zip(arrays).filter(|(_, array)| !array.is_empty()) {
            self.device.upload(next, array)?;
            *place = Some(Buffer::Constant(next).into());
            next += room(array) as Address;
        }
        Ok(places)
    }

    pub(crate) fn launch(&mut self, call: &Call) -> Result<()> {
        if !self.repacking.contains_key(&call.kernel) {
            let kernels = self.device.compile(&[&call.checked_kernel()], self.target.arch, &self.origin)?;
            self.repacking.insert(call.kernel.clone(), kernels[0]);
        }
        self.device.launch(&[call.bound(self.repacking[&call.kernel])?])
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let allocation = Arc::new(Memory::new(&self.device, bytes)?);
        let address = allocation.address;
        self.allocations.push(allocation);
        Ok(address)
    }

    /// Where to read the finished allocation at `address`: there, or in another store's copy, which replaces it.
    fn share(&mut self, address: Address) -> Result<Address> {
        let Some(borrowed) = &mut self.borrowed else { return Ok(address) };
        let index = self.allocations.iter().rposition(|own| own.address == address).expect("the store has made it");
        let Some(other) = published::find_equal(&self.allocations[index])? else { return Ok(address) };
        self.allocations.swap_remove(index);
        borrowed.push(other.clone());
        Ok(other.address)
    }

    fn release_staging(&mut self) -> Result<()> {
        self.staging.take().map_or(Ok(()), |(address, _)| self.device.free(address))
    }
}

impl Drop for WeightStore {
    fn drop(&mut self) {
        (self.allocations, self.borrowed) = (Vec::new(), None);
        if let Err(error) = self.release_staging().and_then(|()| self.device.trim()) {
            eprintln!("nibble: memory could not be returned: {error:#}");
        }
    }
}

pub(crate) fn constant<'g, 'a>(graph: &'g Graph<'a>, id: ValueId) -> Result<&'g Constant<'a>> {
    graph[id].constant.as_ref().with_context(|| format!("{} is not a constant", graph[id].name))
}

/// A hash of the size and of a few evenly spread pieces, so that a constant is compared with few others, if any.
fn fingerprint(bytes: &[u8]) -> u64 {
    const PIECES: usize = 16;
    const PIECE_BYTES: usize = 64;
    let mut hasher = DefaultHasher::new();
    bytes.len().hash(&mut hasher);
    for stretch in bytes.chunks(bytes.len().div_ceil(PIECES).max(PIECE_BYTES)) {
        hasher.write(&stretch[..stretch.len().min(PIECE_BYTES)]);
    }
    hasher.finish()
}

fn integers(constant: &Constant<'_>) -> Option<Arc<[i64]>> {
    let bytes = &constant.bytes;
    Some(match constant.dtype {
        DataType::I64 => bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
        DataType::I32 => bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes).map(i64::from).collect(),
        DataType::I8 => bytes.iter().map(|byte| byte.cast_signed().into()).collect(),
        DataType::U8 | DataType::Bool => bytes.iter().copied().map(i64::from).collect(),
        _ => return None,
    })
}
