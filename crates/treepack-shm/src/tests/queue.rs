//! The pool and the queue when nobody dies.

use super::*;
use crate::Error;
use crate::layout::MAX_PEERS;
use crate::peers::local::PeerId;

#[test]
fn messages_of_every_size_arrive_in_order() {
    let _turn = alone();
    let channel = channel(Settings { capacity: Some(u64::MAX), ..Settings::default() });
    let lengths = [1, 255, 256, 257, 4095, 4096, 4097, 70_000, 20 << 20, 9];
    for (byte, length) in (0..).zip(lengths) {
        put(&channel, byte, length).unwrap();
    }
    for (byte, length) in (0..).zip(lengths) {
        let lease = get(&channel).unwrap();
        assert_eq!((filling(&lease), lease.bytes().len()), (byte, length));
        assert_eq!(lease.bytes().as_ptr().addr() % 256, 0);
    }
}

#[test]
fn capacity_counts_only_unread_bytes() {
    let _turn = alone();
    let channel = channel(Settings { capacity: Some(10_000), ..Settings::default() });
    let mut kept = Vec::new();
    for byte in 0..10 {
        put(&channel, byte, 50_000).unwrap();
        assert!(matches!(put(&channel, 0, 1), Err(Error::Full)));
        kept.push(get(&channel).unwrap());
    }
    assert!(kept.iter().map(filling).eq(0..10));
}

#[test]
fn max_bytes_is_shared_between_sizes() {
    let _turn = alone();
    let limit = 1 << 20;
    let channel = channel(Settings { max_bytes: Some(limit), ..Settings::default() });
    assert!(matches!(put(&channel, 0, 1 << 20), Err(Error::TooLarge { .. })));
    for length in [100, 800_000, 3000, 300_000, 5000, 800_000] {
        while put(&channel, 1, length).is_ok() {}
        assert!(channel.queued().unwrap() > 0);
        assert!(channel.usage().unwrap().committed <= limit);
        while get(&channel).is_ok() {}
    }
    put(&channel, 1, 800_000).unwrap();
    let _kept = get(&channel).unwrap();
    assert!(matches!(put(&channel, 2, 800_000), Err(Error::OverLimit { .. })));
}

#[test]
fn a_ticket_works_once() {
    let _turn = alone();
    let pool = channel(Settings::default());
    let first = write(&pool, 1, 5000).unwrap().park().unwrap();
    assert_eq!(pool.discard_orphans().unwrap(), 0);
    assert_eq!(filling(&pool.redeem(first).unwrap()), 1);
    let second = write(&pool, 2, 5000).unwrap().park().unwrap();
    assert_eq!(first.index, second.index);
    assert!(matches!(pool.redeem(first), Err(Error::Spent)));
    assert_eq!(filling(&pool.redeem(second).unwrap()), 2);
}

#[test]
fn a_child_without_a_slot_pins_what_it_inherits() {
    let _turn = alone();
    let channel = channel(Settings::default());
    put(&channel, 1, 5000).unwrap();
    let lease = get(&channel).unwrap();
    let claim = || PeerId::claim(&channel.peer.region, crate::locked::LockTimeout::Long);
    let crowd: Vec<_> = (1..MAX_PEERS).map(|_| claim().unwrap()).collect();
    assert!(matches!(claim(), Err(Error::TooManyPeers)));
    assert!(completed(fork(|| assert!(matches!(get(&channel), Err(Error::TooManyPeers))))));
    drop((crowd, lease));
    assert_eq!(channel.usage().unwrap().blocks_in_use, 1);
}
