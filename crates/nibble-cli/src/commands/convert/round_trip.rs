//! What attention reads back after a vector was packed, as `docs/kv-cache.md` defines it.

use nibble_graph::packed::{CacheFormat, padded_head_size};

/// The two diagonals of signs, 128 bits each. Heads of 256 go on with the other's.
const SIGNS: [u128; 2] = [0x49f250a9a4c63bbb42f85949e46a0359, 0xbea56562b7a5357a3f628fdc16acee90];

/// The positive Lloyd-Max centroids of a standard normal.
fn centroids(format: CacheFormat) -> Option<&'static [f32]> {
    match format {
        CacheFormat::Turbo2 => Some(&[0.452780, 1.510418]),
        CacheFormat::Turbo3 => Some(&[0.245094, 0.756005, 1.343909, 2.151946]),
        CacheFormat::Turbo4 => Some(&[0.128395, 0.388048, 0.656759, 0.942340, 1.256231, 1.618046, 2.069017, 2.73259]),
        CacheFormat::Q8 => None,
    }
}

/// The row's scale is not rounded to 16 bits.
pub fn round_trip(format: CacheFormat, vector: &[f32]) -> Vec<f32> {
    let mut row = vector.to_vec();
    row.resize(padded_head_size(vector.len()).expect("the head size was checked"), 0.0);
    transform(&mut row, 0);
    let size = |row: &[f32]| (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32).sqrt().max(1e-20);
    if let Some(centroids) = centroids(format) {
        let original = size(&row);
        for x in &mut row {
            let passed = centroids.windows(2).filter(|pair| x.abs() / original >= (pair[0] + pair[1]) / 2.0).count();
            *x = centroids[passed].copysign(*x);
        }
        let scale = original / size(&row);
        row.iter_mut().for_each(|x| *x *= scale);
    } else {
        let step = row.iter().fold(1e-20, |most, x| x.abs().max(most)) / 127.0;
        row.iter_mut().for_each(|x| *x = (*x / step).round() * step);
    }
    transform(&mut row, 1);
    row.truncate(vector.len());
    row
}

/// The rotation if the `first` diagonal is 0, and its inverse if it is 1.
fn transform(row: &mut [f32], first: usize) {
    let flip = |row: &mut [f32], diagonal: usize| {
        let is_set = |channel: usize| SIGNS[(diagonal + channel / 128) % 2] >> (channel % 128) & 1 == 1;
        row.iter_mut().enumerate().filter(|(channel, _)| is_set(*channel)).for_each(|(_, x)| *x = -*x);
    };
    flip(row, first);
    for span in (0..row.len().ilog2()).map(|round| 1 << round) {
        for low in (0..row.len()).filter(|channel| channel & span == 0) {
            let (a, b) = (row[low], row[low + span]);
            (row[low], row[low + span]) = ((a + b) / 2f32.sqrt(), (a - b) / 2f32.sqrt());
        }
    }
    flip(row, 1 - first);
}
