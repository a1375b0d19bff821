//! Compressed frames and their index.

use proptest::prelude::*;
use proptest::sample::select;
use treepack_format::blocks::{self, CompressedBlock};
use treepack_format::cost::{Budget, default_limit};
use treepack_format::{Codec, Compressed, HEADER_SIZE, Header, Reader, Span, Writer};

use crate::encode::{Forms, Frame, encode, finish};
use crate::model::{Inflated, read};
use crate::{seeded, strategies};

const CODECS: [Codec; 2] = [Codec::Lz4, Codec::Zstd];

fn compress(plain: &Frame, codec: Codec) -> (Header, Vec<u8>) {
    let compressed = plain.layout.compress(
        codec,
        |start, out| out.copy_from_slice(&plain.bytes[start..start + out.len()]),
        |count, compress_block| (0..count).map(compress_block).collect(),
    );
    let Compressed { layout, segments } = compressed.unwrap();
    let (header, mut frame) = (layout.header, Vec::new());
    for (position, block) in segments {
        assert!(position >= frame.len());
        frame.resize(position, 0);
        frame.extend(block);
    }
    assert!(frame.len() <= header.length);
    frame.resize(header.length, 0);
    assert_eq!(Header::parse(&frame), Ok(header));
    (header, frame)
}

/// A frame whose data is `zeros` zeros, then `noise` bytes that do not compress.
fn zeros_and_noise(zeros: usize, noise: usize, codec: Codec) -> (Frame, Header, Vec<u8>) {
    let mut state = 1_u64;
    let mut data = vec![0; zeros];
    data.resize_with(zeros + noise, || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    });
    let mut writer = Writer::new(Vec::new());
    writer.reserve(zeros);
    assert_eq!(writer.reserve(noise), zeros);
    let root = writer.nones(1);
    let plain = finish(writer, root, &data);
    let (header, frame) = compress(&plain, codec);
    (plain, header, frame)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn compressed_trees_round_trip(
        trees in strategies::trees(),
        forms in strategies::forms(),
        codec in select(&CODECS),
    ) {
        let (header, frame) = compress(&encode(&trees, Forms { short: false, ..forms }), codec);
        let budget = &mut Budget::new(default_limit(header.length));
        let image = Inflated::new(&header, codec, &frame, budget)?;
        let root = Span::new(header.root, 0..trees.len());
        prop_assert_eq!(read(&Reader::paged(&header, &image), root, budget)?, trees);
    }
}

#[test]
fn a_buffer_that_does_not_shrink_stays_in_one_aligned_piece() {
    for codec in CODECS {
        let (plain, header, frame) = zeros_and_noise(640_000, 700_000, codec);
        let index = blocks::read_index(&header, &frame).unwrap();
        let noise = index.last().unwrap();
        assert!(
            noise.is_raw()
                && noise.stored.len() == 700_000
                && noise.stored.start.is_multiple_of(64)
        );
        assert_eq!(blocks::inflated_size(&index[1..]), 640_000);
        let image = Inflated::new(&header, codec, &frame, &mut Budget::new(1 << 20)).unwrap();
        assert!(image.0[HEADER_SIZE..] == plain.bytes[HEADER_SIZE..header.data().end]);
    }
}

#[test]
fn a_frame_that_shrinks_very_well_still_opens_by_default() {
    let (plain, header, frame) = zeros_and_noise(80 << 20, 0, Codec::Zstd);
    let inflated = blocks::inflated_size(&blocks::read_index(&header, &frame).unwrap());
    assert!(inflated >= 80 << 20 && plain.cost + inflated <= default_limit(header.length));
}

#[test]
fn a_wild_number_anywhere_in_the_index_is_refused() {
    let (_, header, frame) = zeros_and_noise(6400, 5000, Codec::Lz4);
    let words = 1 + 3 * blocks::read_index(&header, &frame).unwrap().len();
    for word in 0..words {
        for wild in [1 << 40, u64::MAX / 24 + 1, u64::MAX] {
            let mut frame = frame.clone();
            frame[HEADER_SIZE + 8 * word..][..8].copy_from_slice(&wild.to_le_bytes());
            assert!(blocks::read_index(&header, &frame).is_err(), "word {word}");
        }
    }
}

#[test]
fn a_block_must_inflate_to_its_exact_size() {
    for codec in CODECS {
        let stored = blocks::deflate(codec, &[5; 1000]).unwrap().unwrap();
        for size in [999, 1000, 1001] {
            let block = CompressedBlock { image: 0..size, stored: 0..stored.len() };
            assert_eq!(block.inflate(codec, &stored, &mut vec![0; size]).is_ok(), size == 1000);
        }
    }
}
