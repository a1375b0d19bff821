//! Each test kills a child before its first store, then before its second, and so on to the end.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use super::*;
use crate::layout::{BACKED, DESCRIPTOR, IN_ORDER, LISTED, PAGE, TABLE_START};
use crate::locked::LockTimeout;
use crate::{Error, Producer};

/// Calls `round` with 1, 2, ... until it says that its child completed.
pub fn at_every_store(mut round: impl FnMut(u64) -> bool) {
    let stores = (1..10_000).find(|&store| round(store)).expect("the child never completed");
    assert!(stores > 10, "the crash points are not reached");
}

pub fn run_until(store: u64, work: impl FnOnce()) -> bool {
    completed(fork(|| {
        crash_before(store);
        work();
    }))
}

/// Checks the derived state against the primary state, without using `repair`.
pub fn audit(channel: &Endpoint) {
    channel.usage().unwrap();
    let locked = channel.peer.lock(LockTimeout::Long).unwrap();
    let (region, header) = (locked.region, locked.header);
    let follow = |first: u64| {
        let next = |&index: &u64| (index != 0).then(|| region.block(index).link.get() & !LISTED);
        let indexes = std::iter::successors(Some(first), next).take_while(|&index| index != 0);
        indexes.take(100_000).collect::<Vec<_>>()
    };

    let mut queued: Vec<_> = region.blocks().filter(|(_, block)| block.is_queued()).collect();
    queued.sort_by_key(|(_, block)| block.stamp.get());
    if let Some(broadcast) = region.broadcast() {
        assert_eq!(broadcast.newest.get(), queued.last().map_or(0, |&(index, _)| index));
        let in_order =
            || broadcast.subscribers.iter().filter(|subscriber| subscriber.mode.get() == IN_ORDER);
        let unseen = |seen| {
            queued.iter().find(|(_, block)| block.stamp.get() > seen).map_or(0, |&(index, _)| index)
        };
        assert!(
            in_order().all(|subscriber| subscriber.next.get() == unseen(subscriber.seen.get()))
        );
        // The newest message keeps its stamp after every subscriber has received subscriber.
        queued.pop_if(|_| in_order().all(|subscriber| subscriber.next.get() == 0));
    }
    assert_eq!(
        follow(header.hot.head.get()),
        queued.iter().map(|&(index, _)| index).collect::<Vec<_>>()
    );
    assert_eq!(header.hot.tail.get(), queued.last().map_or(0, |&(index, _)| index));
    assert_eq!(header.hot.queued.get(), queued.len() as u64);
    assert_eq!(
        header.hot.queued_bytes.get(),
        queued.iter().map(|(_, block)| block.capacity_cost()).sum()
    );

    let lists = header.classes.iter().flat_map(|class| [class.warm.get(), class.cold.get()]);
    let mut listed: Vec<_> = lists.flat_map(follow).collect();
    listed.sort_unstable();
    let free = || region.blocks().filter(|(_, block)| !block.is_in_use());
    assert_eq!(listed, free().map(|(index, _)| index).collect::<Vec<_>>());
    let idle =
        free().filter(|(_, block)| block.size() >= PAGE).map(|(_, block)| block.charged()).sum();
    assert_eq!(header.hot.idle_bytes.get(), idle);
    let charged = region.blocks().map(|(_, block)| block.charged() + DESCRIPTOR).sum();
    assert_eq!(header.charged.get(), charged);
    assert!(charged <= header.max_bytes.get());

    let mut spans: Vec<_> =
        region.blocks().map(|(_, block)| (block.offset(), block.size())).collect();
    spans.sort_unstable();
    spans.push((header.extent.get(), 0));
    assert!(spans.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0), "blocks overlap");

    // Every block that is marked `BACKED` has its pages, and at most one unfinished slab is
    // uncharged.
    let real = region.file.metadata().unwrap().blocks() * 512 - TABLE_START;
    let real = real
        - region.broadcast().map_or(0, |state| (size_of_val(state) as u64).next_multiple_of(PAGE));
    let backed = region
        .blocks()
        .filter(|(_, block)| block.charge.has(BACKED))
        .map(|(_, block)| block.charged());
    assert!((backed.sum::<u64>()..=charged + 2 * PAGE).contains(&real));
}

/// Everything queued, and how many deaths were reported on the way.
pub fn drain(channel: &Endpoint) -> (Vec<u8>, usize) {
    let (mut bytes, mut deaths) = (Vec::new(), 0);
    loop {
        match get(channel) {
            Ok(lease) => bytes.push(filling(&lease)),
            Err(Error::PeerDied(..)) => deaths += 1,
            Err(Error::Empty) => return (bytes, deaths),
            Err(error) => panic!("{error}"),
        }
    }
}

pub fn assert_recovered(channel: &Endpoint) {
    audit(channel);
    let usage = channel.usage().unwrap();
    assert_eq!((usage.blocks_in_use, usage.peers), (0, 1));
}

fn small() -> Settings {
    Settings { max_bytes: Some(1 << 20), ..Settings::default() }
}

#[test]
fn a_writer_dies_carving_growing_or_publishing() {
    let _turn = alone();
    let mut outcomes = BTreeSet::new();
    at_every_store(|store| {
        let channel = channel(small());
        put(&channel, 1, 5000).unwrap();
        let done = run_until(store, || {
            for (byte, length) in [(2, 2000), (3, 100_000), (4, 2000)] {
                put(&channel, byte, length).unwrap();
            }
        });
        audit(&channel);
        put(&channel, 9, 2000).unwrap();
        let (bytes, deaths) = drain(&channel);
        assert!(deaths == 1 || (deaths == 0 && bytes == [1, 9]));
        assert_recovered(&channel);
        outcomes.insert(bytes);
        done
    });
    let prefixes = [vec![1, 9], vec![1, 2, 9], vec![1, 2, 3, 9], vec![1, 2, 3, 4, 9]];
    assert_eq!(outcomes, prefixes.into());
}

#[test]
fn a_reader_dies_taking_holding_or_releasing() {
    let _turn = alone();
    let mut outcomes = BTreeSet::new();
    at_every_store(|store| {
        let channel = channel(small());
        for byte in 1..=3 {
            put(&channel, byte, 5000).unwrap();
        }
        let done = run_until(store, || {
            drop(get(&channel).unwrap());
            std::mem::forget(get(&channel).unwrap());
        });
        audit(&channel);
        outcomes.insert(drain(&channel).0);
        assert_recovered(&channel);
        done
    });
    assert_eq!(outcomes, [vec![1, 2, 3], vec![2, 3], vec![3]].into());
}

#[test]
fn a_writer_dies_giving_memory_back() {
    let _turn = alone();
    at_every_store(|store| {
        let channel = channel(small());
        put(&channel, 1, 900_000).unwrap();
        drop(get(&channel).unwrap());
        let done = run_until(store, || drop(write(&channel, 2, 300_000).unwrap()));
        audit(&channel);
        put(&channel, 3, 1_000_000).unwrap();
        assert_eq!(drain(&channel).0, [3]);
        assert_recovered(&channel);
        done
    });
}

#[test]
fn a_process_dies_repairing_after_another() {
    let _turn = alone();
    at_every_store(|store| {
        let channel = channel(small());
        for byte in 1..=4 {
            put(&channel, byte, 5000).unwrap();
        }
        let kept = get(&channel).unwrap();
        completed(fork(|| {
            std::mem::forget((get(&channel).unwrap(), write(&channel, 9, 5000).unwrap()));
            std::mem::forget(channel.peer.lock(LockTimeout::Long).unwrap());
        }));
        let done = run_until(store, || drop(channel.peer.lock(LockTimeout::Long).unwrap()));
        audit(&channel);
        put(&channel, 5, 5000).unwrap();
        let (bytes, deaths) = drain(&channel);
        assert_eq!((bytes, filling(&kept)), (vec![3, 4, 5], 1));
        assert_eq!(deaths, 1, "one death is reported once");
        drop(kept);
        assert_recovered(&channel);
        done
    });
}

#[test]
fn a_declared_producer_never_seems_finished_when_it_was_cut_short() {
    let _turn = alone();
    let mut outcomes = BTreeSet::new();
    at_every_store(|store| {
        let channel = channel(Settings { producers: Some(1), ..small() });
        let invitation = channel.invite().unwrap();
        let done = run_until(store, || {
            channel.accept_invitation(Some(invitation.serial())).unwrap();
            let producer = Producer::begin(channel.clone()).unwrap();
            put(&channel, 1, 5000).unwrap();
            producer.end(None).unwrap();
        });
        drop(invitation);
        let (mut received, mut deaths) = (0, 0);
        let mut wait = Wait::new(Some(Duration::from_secs(10)));
        loop {
            match channel.receive(&mut wait) {
                Ok(lease) => received += lease.iter().count(),
                Err(Error::PeerDied(..)) => deaths += 1,
                Err(Error::Ended) => break,
                Err(error) => panic!("{error}"),
            }
        }
        outcomes.insert((received, deaths));
        assert_recovered(&channel);
        done
    });
    assert_eq!(outcomes, [(0, 1), (1, 1), (1, 0)].into());
}

#[test]
fn a_process_dies_parking_or_forking() {
    let _turn = alone();
    at_every_store(|store| {
        let channel = channel(small());
        put(&channel, 1, 5000).unwrap();
        let kept = get(&channel).unwrap();
        let done = run_until(store, || {
            write(&channel, 2, 5000).unwrap().park().unwrap();
            completed(fork(|| crash_before(0)));
        });
        // A grandchild may outlive its killed parent for a moment.
        while channel.usage().unwrap().peers > 1 {
            std::thread::yield_now();
        }
        assert!(channel.discard_orphans().unwrap() >= done.into());
        assert_eq!(filling(&kept), 1);
        drop(kept);
        assert_recovered(&channel);
        done
    });
}

#[test]
fn a_process_dies_creating_joining_or_removing_a_named_channel() {
    let _turn = alone();
    let path = std::env::temp_dir().join(format!("treepack-test-{}", std::process::id()));
    let open = || Endpoint::open(&path, small(), DEFAULTS).unwrap();
    at_every_store(|store| {
        let done = run_until(store, || {
            let first = open();
            put(&open(), 1, 5000).unwrap();
            drop(first);
        });
        let channel = open();
        let bytes = drain(&channel).0;
        assert!(bytes == [1] || (bytes.is_empty() && !done), "a message waits for its receiver");
        drop(channel);
        assert!(!path.exists());
        done
    });
}

#[test]
fn a_stopped_owner_keeps_the_lock_while_timeouts_fire() {
    let _turn = alone();
    let channel = channel(small());
    put(&channel, 1, 5000).unwrap();
    put(&channel, 2, 5000).unwrap();
    let lease = get(&channel).unwrap();
    let child = fork(|| {
        let _locked = channel.peer.lock(LockTimeout::Long).unwrap();
        SIGNAL.store(libc::SIGSTOP, Relaxed);
        crash_before(1);
    });
    assert!(!completed(child));
    assert!(matches!(get(&channel), Err(Error::Empty)));
    assert!(matches!(put(&channel, 3, 10), Err(Error::Full)));
    drop(lease);
    signal(child, libc::SIGCONT);
    assert!(completed(child));
    assert_eq!(drain(&channel).0, [2]);
    assert_recovered(&channel);
}
