//! A broadcast, and writing in place, with a child that is killed before each of its stores.

use std::collections::BTreeSet;

use super::crashes::{assert_recovered, at_every_store, audit, drain, run_until};
use super::*;

fn new_broadcast() -> Arc<Endpoint> {
    channel(Settings { is_broadcast: true, max_bytes: Some(1 << 20), ..Settings::default() })
}

/// Only the newest message is kept.
fn assert_all_released(broadcast: &Endpoint) {
    audit(broadcast);
    let usage = broadcast.usage().unwrap();
    assert_eq!((usage.blocks_in_use, usage.queued, usage.peers), (1, 0, 1));
}

#[test]
fn every_subscriber_gets_the_same_from_a_sender_that_dies() {
    let _turn = alone();
    let mut outcomes = BTreeSet::new();
    at_every_store(|store| {
        let broadcast = new_broadcast();
        let [ahead, behind, latest] =
            [false, false, true].map(|latest| broadcast.subscribe(latest).unwrap());
        put(&broadcast, 1, 5000).unwrap();
        assert_eq!(drain(&ahead).0, [1]);
        let done =
            run_until(store, || (2..=3).for_each(|byte| put(&broadcast, byte, 5000).unwrap()));
        audit(&broadcast);
        let bytes = drain(&behind).0;
        assert_eq!(drain(&ahead).0, bytes[1..]);
        assert_eq!(drain(&latest).0, bytes[bytes.len() - 1..]);
        drop((ahead, behind, latest));
        assert_all_released(&broadcast);
        outcomes.insert(bytes);
        done
    });
    assert_eq!(outcomes, [vec![1], vec![1, 2], vec![1, 2, 3]].into());
}

#[test]
fn a_subscriber_that_dies_takes_nothing_from_the_others() {
    let _turn = alone();
    at_every_store(|store| {
        let broadcast = new_broadcast();
        let survivor = broadcast.subscribe(false).unwrap();
        put(&broadcast, 1, 5000).unwrap();
        let done = run_until(store, || {
            let own = broadcast.subscribe(false).unwrap();
            (2..=4).for_each(|byte| put(&broadcast, byte, 5000).unwrap());
            drop(get(&own).unwrap());
            std::mem::forget(get(&own).unwrap());
        });
        put(&broadcast, 9, 5000).unwrap();
        let bytes = drain(&survivor).0;
        assert_eq!(bytes, [&[1, 2, 3, 4][..bytes.len() - 1], &[9]].concat());
        drop(survivor);
        assert_all_released(&broadcast);
        done
    });
}

#[test]
fn a_writer_in_place_sends_all_or_nothing() {
    let _turn = alone();
    let mut outcomes = BTreeSet::new();
    at_every_store(|store| {
        let channel = channel(Settings { max_bytes: Some(1 << 20), ..Settings::default() });
        let done = run_until(store, || {
            let mut reservation = channel.keep(write(&channel, 7, 5000).unwrap()).unwrap();
            finish(|wait| reservation.publish(&channel, wait)).unwrap();
        });
        audit(&channel);
        outcomes.insert(drain(&channel).0);
        assert_recovered(&channel);
        done
    });
    assert_eq!(outcomes, [vec![], vec![7]].into());
}
