//! What the emulator and a GPU must both do, against references on the host. `--ignored` runs the GPU's half.

mod common;

use std::array::from_fn;
use std::sync::atomic::Ordering;

use common::{download, params, run, upload};
use half::{bf16, f16};
use nibble_device::{Device, KernelSpec, Launch};

macro_rules! on_both_devices {
    ($($test:ident),* $(,)?) => {
        mod emulator {
            $(#[test]
            fn $test() {
                super::$test(&*nibble_emulator::open().unwrap());
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&*nibble_device::cuda::open(0).unwrap());
            })*
        }
    };
}

on_both_devices![
    arithmetic_rounds_once,
    approximations_are_close,
    fragments_multiply_as_documented,
    a_product_keeps_its_bits_with_operands_swapped,
    threads_and_blocks_cooperate,
    rings_deliver_every_tile,
    recordings_replay_and_patch,
    timed_launches_run_once,
    memory_moves_intact,
    a_shortage_of_memory_is_explained,
    any_thread_may_call,
];

/// A 16-bit float type.
#[derive(Clone, Copy)]
struct Format {
    name: &'static str,
    value: fn(u16) -> f64,
    infinity: u16,
}

const FORMATS: [Format; 2] = [
    Format { name: "f16", value: |bits| f16::from_bits(bits).into(), infinity: 0x7c00 },
    Format { name: "bf16", value: |bits| bf16::from_bits(bits).into(), infinity: 0x7f80 },
];

impl Format {
    /// Rounds `x + tiny` by searching all values, where `tiny` is below the precision of `x`.
    fn round(self, x: f64, tiny: f64) -> u16 {
        if x.is_nan() {
            return 0x7fff;
        }
        let value = |bits| match bits == self.infinity {
            true => 2.0 * (self.value)(bits - 1) - (self.value)(bits - 2),
            false => (self.value)(bits),
        };
        let below = (0..15).rev().fold(0u16, |bits, bit| {
            let next = bits | 1 << bit;
            if next < self.infinity && value(next) <= x.abs() { next } else { bits }
        });
        let excess = x.abs() - (value(below) + value(below + 1)) / 2.0;
        let excess = if excess == 0.0 { tiny * x.signum() } else { excess };
        (below + u16::from(excess > 0.0 || excess == 0.0 && below % 2 == 1)) | u16::from(x.is_sign_negative()) << 15
    }

    fn fma(self, a: u16, b: u16, c: u16) -> u16 {
        let (product, c) = ((self.value)(a) * (self.value)(b), (self.value)(c));
        let (large, small) = if product.abs() > c.abs() { (product, c) } else { (c, product) };
        self.round(large + small, small - (large + small - large))
    }

    /// Gives all NaNs the same bits.
    fn canonical(self, pair: u32) -> u32 {
        pack(halves(pair).map(|bits| if bits & 0x7fff > self.infinity { 0x7fff } else { bits }))
    }
}

fn halves(pair: u32) -> [u16; 2] {
    bytemuck::cast(pair)
}

fn pack(halves: [u16; 2]) -> u32 {
    bytemuck::cast(halves)
}

fn random_words(count: usize) -> Vec<u32> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
    std::iter::successors(Some(1), next).skip(1).take(count).map(|state| (state >> 32) as u32).collect()
}

fn case(device: &dyn Device, name: &str, format: Format) -> Launch {
    let spec = KernelSpec::new("selftest/wrappers.cu", "selftest").with("CASE", name).with("T", format.name);
    common::compile(device, spec)
}

fn arithmetic_rounds_once(device: &dyn Device) {
    const COUNT: usize = 1 << 14;
    for format in FORMATS {
        let mut input = random_words(3 * COUNT);
        // A product that is a tie, and an addend too small for 32 bits to notice: two roundings get these wrong.
        let (three, above_256) = (format.round(3.0, 0.0), format.round(256.0, 0.0) + 1);
        input[..3].copy_from_slice(&[pack([three; 2]), pack([above_256; 2]), pack([1, 0x8001])]);
        let launch = Launch { grid: [COUNT as u32 / 256, 1, 1], threads: 256, ..case(device, "arithmetic", format) };
        let output = run(device, &launch, &input, 9 * COUNT, 0).unwrap();
        assert_eq!(halves(output[0])[0], halves(output[0])[1] + 1);
        for (&words, output) in input.as_chunks::<3>().0.iter().zip(output.chunks(9)) {
            let [a, b, c] = words.map(halves);
            let narrow = words.map(|word| format.round(f32::from_bits(word).into(), 0.0));
            let floats = [
                pack(from_fn(|i| format.fma(a[i], b[i], c[i]))),
                pack(from_fn(|i| format.fma(a[i], b[i], 0x8000))),
                pack([narrow[0], narrow[1]]),
                narrow[2].into(),
                format.canonical(pack([a[0], b[0]])),
            ];
            assert_eq!(from_fn(|i| format.canonical(output[i])), floats, "{} {words:x?}", format.name);
            let bytes: [u8; 8] = bytemuck::cast([a, b]);
            let picked = u32::from_le_bytes(from_fn(|i| bytes[words[2] as usize >> (4 * i) & 7]));
            assert_eq!(output[5..], [pack([a[0]; 2]), pack([a[1]; 2]), words[0] & words[1] | words[2], picked]);
        }
    }
}

fn approximations_are_close(device: &dyn Device) {
    let x: [f32; 32] = from_fn(|i| 1.0 + 4.3 * i as f32);
    let output = run(device, &case(device, "approximations", FORMATS[0]), &x.map(f32::to_bits), 128, 0).unwrap();
    let output: &[[f32; 4]] = bytemuck::cast_slice(&output);
    assert!((output[0][3] - 0.842_700_8).abs() < 1e-6);
    for (x, found) in x.map(f64::from).into_iter().zip(output) {
        let expected = [if x > 126.0 { 0.0 } else { (-x).exp2() }, 1.0 / x, 1.0 / x.sqrt()];
        assert!(expected.iter().zip(found).all(|(e, &f)| (e - f64::from(f)).abs() <= e * 3e-7), "{x}: {found:?}");
    }
}

/// `c + a b` as the kernel computes it, where `b` is given by columns.
fn product(device: &dyn Device, format: Format, a: &[[u16; 16]], b: &[[u16; 16]], c: [[f32; 8]; 16]) -> [[f32; 8]; 16] {
    let b_by_rows: [[u16; 8]; 16] = from_fn(|k| from_fn(|column| b[column][k]));
    let operands = [a.as_flattened(), b[..8].as_flattened(), b_by_rows.as_flattened()].concat();
    let mut input: Vec<u32> = operands.as_chunks().0.iter().map(|&pair| pack(pair)).collect();
    input.extend(c.as_flattened().iter().map(|x| x.to_bits()));
    let output = run(device, &case(device, "product", format), &input, 256, 0).unwrap();
    assert_eq!(output[..128], output[128..], "the transposing load gives another b");
    from_fn(|row| from_fn(|column| f32::from_bits(output[8 * row + column])))
}

/// Two matrices of 16 rows.
fn matrices(format: Format, value: fn(u32) -> f64) -> [[[u16; 16]; 16]; 2] {
    let words = random_words(512);
    from_fn(|matrix| from_fn(|row| from_fn(|k| format.round(value(words[256 * matrix + 16 * row + k]), 0.0))))
}

fn fragments_multiply_as_documented(device: &dyn Device) {
    for format in FORMATS {
        // Small integers, whose sums are exact in any order.
        let [a, b] = matrices(format, |word| f64::from(word % 201) - 100.0);
        let c: [[f32; 8]; 16] = from_fn(|row| from_fn(|column| (8 * row + column) as f32));
        let dot = |i: usize, j: usize| (0..16).map(|k| (format.value)(a[i][k]) * (format.value)(b[j][k])).sum::<f64>();
        assert_eq!(product(device, format, &a, &b, c), from_fn(|i| from_fn(|j| c[i][j] + dot(i, j) as f32)));
    }
}

fn a_product_keeps_its_bits_with_operands_swapped(device: &dyn Device) {
    for format in FORMATS {
        let [a, b] = matrices(format, |word| (f64::from(word) / 2e9 - 1.0).powi(5));
        let c = [[0.3; 8]; 16];
        let (straight, swapped) = (product(device, format, &a, &b, c), product(device, format, &b, &a, c));
        assert_eq!(straight[..8], from_fn::<[f32; 8], 8, _>(|i| from_fn(|j| swapped[j][i])));
    }
}

fn threads_and_blocks_cooperate(device: &dyn Device) {
    let input: Vec<u32> = random_words(30 * 96).iter().map(|word| word >> 16).collect();
    let launch = Launch { grid: [2, 3, 5], threads: 96, ..case(device, "total", FORMATS[0]) };
    let mut expected = vec![input.iter().sum::<u32>() + 11, 0];
    expected.extend(input.chunks(96).map(|block| block.iter().sum::<u32>()));
    assert_eq!(run(device, &launch, &input, 32, 11).unwrap(), expected);
}

fn rings_deliver_every_tile(device: &dyn Device) {
    let input = random_words(7 * 128);
    let launch = Launch { shared_bytes: 1536, ..case(device, "ring", FORMATS[0]) };
    assert_eq!(run(device, &launch, &input, 8 * 128, 7).unwrap(), [&input[..], &[0; 128]].concat());
    if device.info().arch >= 90 {
        let shared_bytes = device.info().shared_per_block as u32;
        let launch = Launch { grid: [2, 1, 1], threads: 96, shared_bytes, ..case(device, "pipeline", FORMATS[0]) };
        assert_eq!(run(device, &launch, &input, 2 * input.len(), 14).unwrap(), input.repeat(2));
    }
}

/// Launches that each add 1 to word `i` of a buffer and write word `i + 1`.
fn chain(device: &dyn Device, buffer: u64, length: u64) -> Vec<Launch> {
    let (launch, overlaps) = (case(device, "increment", FORMATS[0]), device.info().arch >= 90);
    let link = |i| Launch {
        params: params(buffer + 4 * i, buffer + 4 * (i + 1), 1),
        overlap: overlaps && i > 0,
        ..launch.clone()
    };
    (0..length).map(link).collect()
}

fn recordings_replay_and_patch(device: &dyn Device) {
    let (buffer, mapped) = (upload(device, &[10, 0, 0, 0]), device.allocate_mapped(2).unwrap());
    let mut launches = chain(device, buffer, 3);
    let mut recording = device.record(&launches).unwrap();
    assert_eq!(download(device, buffer, 4), [10, 0, 0, 0]);
    recording.replay().unwrap();
    launches[2].params = params(buffer, mapped.address(), 5);
    launches[2].grid[0] = 3;
    launches[2].shared_bytes = 60_000;
    recording.patch(2, &launches[2]).unwrap();
    assert_eq!(download(device, buffer, 4), [10, 11, 12, 13]);
    device.upload(buffer, &[20]).unwrap();
    recording.replay().unwrap();
    device.synchronize().unwrap();
    assert_eq!(mapped.words().iter().map(|word| word.load(Ordering::Relaxed)).collect::<Vec<_>>(), [26 << 32 | 25, 27]);
    assert_eq!(download(device, buffer, 4), [20, 21, 22, 13]);

    assert!(recording.patch(3, &launches[2]).unwrap_err().to_string().contains("no launch 3"));
    assert!(recording.patch(0, &case(device, "total", FORMATS[0])).unwrap_err().to_string().contains("the kernel"));
    // A failed recording leaves the device fit for the next.
    launches[1].threads = 33;
    assert!(device.record(&launches).is_err());
    device.record(&[]).unwrap().replay().unwrap();
    device.record(&launches[..1]).unwrap().replay().unwrap();
}

fn timed_launches_run_once(device: &dyn Device) {
    let buffer = upload(device, &[0; 4]);
    let mut launches = chain(device, buffer, 4);
    // The last result feeds the first launch, so a second run would show.
    launches[3].params = params(buffer + 12, buffer, 1);
    let times = device.launch_timed(&launches).unwrap();
    assert!(times.len() == 4 && times.iter().all(|time| !time.is_zero()));
    assert_eq!(download(device, buffer, 4), [4, 1, 2, 3]);
}

fn memory_moves_intact(device: &dyn Device) {
    // The largest goes round the staging buffers several times and ends in the middle of one.
    for words in [0, 1, 1000, 300_001, 40_000_003] {
        let mut expected = random_words(words.min(100_003)).repeat(words / 100_003 + 1);
        expected.truncate(words);
        let (first, second) = (upload(device, &expected), device.allocate(4 * words).unwrap());
        assert_eq!([first % 256, second % 256], [0, 0]);
        device.copy(second, first, 4 * words).unwrap();
        device.free(first).unwrap();
        device.zero(second, words / 8 * 4).unwrap();
        expected[..words / 8].fill(0);
        assert!(download(device, second, words) == expected, "{words} words");
        device.free(second).unwrap();
    }
}

fn a_shortage_of_memory_is_explained(device: &dyn Device) {
    let message = device.allocate(1 << 44).unwrap_err().to_string();
    assert!(message.contains("17592186044416 bytes are needed") && message.contains("are free"), "{message}");
    device.free(device.allocate(1).unwrap()).unwrap();
}

fn any_thread_may_call(device: &dyn Device) {
    std::thread::scope(|scope| {
        for start in 0..4 {
            scope.spawn(move || {
                let buffer = upload(device, &[start; 51]);
                device.launch(&chain(device, buffer, 25)).unwrap();
                device.record(&chain(device, buffer + 100, 25)).unwrap().replay().unwrap();
                assert_eq!(download(device, buffer, 51), Vec::from_iter(start..start + 51));
            });
        }
    });
}
