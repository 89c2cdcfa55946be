//! Warp-wide instructions, on the operands that all 32 lanes have left.

use std::arch::x86_64::*;
use std::array::from_fn;

use anyhow::Result;

use crate::abi::{Stop, WARP};
use crate::block::Block;

/// Ten words of each lane. Lane 4 g + t has the place 8 t + g, so that eight rows or columns form a vector.
#[derive(Clone, Default)]
#[repr(C, align(64))]
pub struct Registers([[u32; WARP]; 10]);

pub const fn place(lane: usize) -> usize {
    lane % 4 * 8 + lane / 4
}

impl Registers {
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn execute(&mut self, stop: Stop, block: &Block) -> Result<()> {
        match stop.reason() {
            Stop::SHUFFLE => self.shuffle(),
            Stop::MMA_F16 => self.mma::<false>(),
            Stop::MMA_BF16 => self.mma::<true>(),
            Stop::MMA_I8 => self.mma_bytes(),
            Stop::LOAD_MATRICES => self.load_matrices::<false>(block)?,
            Stop::LOAD_MATRICES_TRANSPOSED => self.load_matrices::<true>(block)?,
            _ => {}
        }
        Ok(())
    }

    /// Words 0 and 1 are the value, and word 2 is the lane to take it from.
    fn shuffle(&mut self) {
        let sources = self.0[2].map(|lane| place(lane as usize % WARP));
        for word in &mut self.0[..2] {
            *word = sources.map(|source| word[source]);
        }
    }

    /// Words 4 and 5 are the address of a row. Words 0 to 3 receive the matrices.
    #[inline]
    fn load_matrices<const TRANSPOSED: bool>(&mut self, block: &Block) -> Result<()> {
        for matrix in 0..4 {
            let mut rows = [[0u16; 8]; 8];
            for (index, row) in rows.iter_mut().enumerate() {
                let place = place(8 * matrix + index);
                let address = self.0[4][place] as usize | (self.0[5][place] as usize) << 32;
                block.check_shared("load_matrices", address, 16, 16)?;
                // SAFETY: the row lies in the block's shared memory, aligned.
                *row = unsafe { *(address as *const [u16; 8]) };
            }
            let element = |g: usize, k: usize| u32::from(if TRANSPOSED { rows[k][g] } else { rows[g][k] });
            for t in 0..4 {
                for g in 0..8 {
                    self.0[matrix][8 * t + g] = element(g, 2 * t) | element(g, 2 * t + 1) << 16;
                }
            }
        }
        Ok(())
    }

    /// As [`Self::mma`], for words of four signed bytes and sums of 32 bits.
    #[target_feature(enable = "avx2")]
    fn mma_bytes(&mut self) {
        // SAFETY: both are 1280 bytes of plain data, and the struct is aligned for vectors.
        let words = unsafe { &mut *(&raw mut self.0).cast::<[[__m256i; 4]; 10]>() };
        // The even and the odd bytes of each word, in 16 bits.
        let widen = |bytes| [_mm256_slli_epi16::<8>(bytes), bytes].map(|high| _mm256_srai_epi16::<8>(high));
        for (far, t) in (0..8).map(|quad| (quad / 4, quad % 4)) {
            let (a, b) = ([0, 1].map(|half| widen(words[4 + 2 * far + half][t])), widen(words[8 + far][t]));
            for (half, column) in (0..16).map(|at| (at / 8, at % 8)) {
                let sum = &mut words[2 * half + column % 2][column / 2];
                for (a, b) in a[half].into_iter().zip(b) {
                    let own = _mm256_permutevar8x32_epi32(b, _mm256_set1_epi32(column as i32));
                    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(a, own));
                }
            }
        }
    }

    /// Words 0 to 3 are c, 4 to 7 are a, and 8 and 9 are b. Each element adds its products in ascending order of k.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn mma<const BF16: bool>(&mut self) {
        // SAFETY: both are 1280 bytes of plain data, and the struct is aligned for vectors.
        let words = unsafe { &mut *(&raw mut self.0).cast::<[[__m256i; 4]; 10]>() };
        let mut a = [[_mm256_setzero_ps(); 16]; 2];
        let mut b = [_mm256_setzero_ps(); 16];
        for pair in 0..8 {
            let (k, far, t) = (2 * pair, pair / 4, pair % 4);
            [a[0][k], a[0][k + 1]] = widen::<BF16>(words[4 + 2 * far][t]);
            [a[1][k], a[1][k + 1]] = widen::<BF16>(words[5 + 2 * far][t]);
            [b[k], b[k + 1]] = widen::<BF16>(words[8 + far][t]);
        }
        // SAFETY: a vector is eight floats. Hiding the address makes the broadcasts loads rather than shuffles.
        let b = unsafe { &*std::hint::black_box(&raw const b).cast::<[[f32; 8]; 16]>() };
        for (half, a) in a.iter().enumerate() {
            let mut sums: [__m256; 8] = from_fn(|column| _mm256_castsi256_ps(words[2 * half + column % 2][column / 2]));
            for (&a, b) in a.iter().zip(b) {
                for (sum, &b) in sums.iter_mut().zip(b) {
                    *sum = _mm256_fmadd_ps(a, _mm256_set1_ps(b), *sum);
                }
            }
            for (column, sum) in sums.into_iter().enumerate() {
                words[2 * half + column % 2][column / 2] = _mm256_castps_si256(sum);
            }
        }
    }
}

/// The low and the high halves of eight pairs.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn widen<const BF16: bool>(pairs: __m256i) -> [__m256; 2] {
    if BF16 {
        let high = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
        return [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(high)];
    }
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    let halves = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(pairs, order));
    [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
}
