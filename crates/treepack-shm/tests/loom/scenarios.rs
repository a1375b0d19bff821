//! Peers that send and receive at once, in every order that loom can find.

use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::thread::JoinHandle;

use crate::layout::{Header, PAGE, PeerTable, TABLE_START};
use crate::os::futex::{AtomicU64, DEAD, WEAKEN, modelling};
use crate::peers::local::Purpose;
use crate::peers::registry::Registry;
use crate::pool::region::Region;
use crate::{Endpoint, Error, Result, Settings, Wait};

const LOCAL_PEERS: usize = 4;
const BLOCKS: usize = 5;
/// Smaller blocks are made many at a time.
const LENGTH: usize = PAGE as usize;

struct Peer {
    endpoint: Endpoint,
    /// For each block, plain memory on which loom reports a race.
    payloads: Rc<[UnsafeCell<u8>; BLOCKS]>,
}

// SAFETY: loom's threads take turns on one real thread.
unsafe impl Send for Peer {}
// SAFETY: loom's threads take turns on one real thread.
unsafe impl Sync for Peer {}

impl Peer {
    fn put(&self, message: u8) {
        let quick = self.endpoint.reserve_now(LENGTH).unwrap();
        let mut draft =
            quick.unwrap_or_else(|| finish(|wait| self.endpoint.reserve(LENGTH, wait)).unwrap());
        // SAFETY: loom fails the test if another thread can access the cell at the same time.
        self.payload(draft.bytes_mut()).with_mut(|byte| unsafe { *byte = message });
        finish(|wait| draft.publish(wait)).unwrap();
    }

    /// Returns `None` at the end of the stream.
    fn get(&self) -> Option<u8> {
        let quick = self.endpoint.receive_now().unwrap();
        match quick.map_or_else(|| finish(|wait| self.endpoint.receive(wait)), Ok) {
            Err(Error::Ended) => None,
            // SAFETY: loom fails the test if another thread can access the cell at the same time.
            lease => Some(self.payload(lease.unwrap().bytes()).with(|byte| unsafe { *byte })),
        }
    }

    fn payload(&self, bytes: &[u8]) -> &UnsafeCell<u8> {
        &self.payloads[bytes.as_ptr().addr() / LENGTH % BLOCKS]
    }
}

fn finish<T>(mut slice: impl FnMut(&mut Wait) -> Result<Option<T>>) -> Result<T> {
    let mut wait = Wait::new(None);
    loop {
        if let Some(value) = slice(&mut wait)? {
            return Ok(value);
        }
    }
}

fn words<T: ?Sized>(part: &T) -> &[AtomicU64] {
    // SAFETY: callers pass only structs of the layout, which are aligned atomics and zeroed
    // padding.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(part).cast(), size_of_val(part) / 8) }
}

/// Every word of shared memory that a scenario may write to.
fn shared_words(region: &Region) -> Vec<&AtomicU64> {
    crate::os::commit(&region.file, TABLE_START, PAGE).unwrap();
    let header = region.header();
    let blocks = 0..BLOCKS as u64;
    // The classes of larger blocks, and the rest of each table, are never written to.
    let before_classes = words(header)[..std::mem::offset_of!(Header, classes) / 8].iter();
    let fields = [&header.blocks, &header.extent, &header.charged, &header.charged_small];
    let counts = &words(&header.peers)[..std::mem::offset_of!(PeerTable, slots) / 8];
    let broadcast = region.broadcast().map(|broadcast| {
        &words(broadcast)[..8 + LOCAL_PEERS * size_of_val(&broadcast.subscribers[0]) / 8]
    });
    let parts = (fields.into_iter().map(words))
        .chain([words(&header.classes), counts, words(&header.peers.slots[..LOCAL_PEERS])])
        .chain(
            blocks.flat_map(|index| [words(region.block(index)), words(header.generation(index))]),
        )
        .chain(broadcast);
    before_classes.chain(parts.flatten()).collect()
}

#[derive(Clone, Copy)]
enum JoinAs {
    Channel,
    Subscriber,
    Latest,
}

type Work = fn(&Peer) -> Vec<u8>;

/// Runs `first` and each of the `others` as a separate peer, and passes `judge` the messages that
/// each received.
fn check(
    settings: Settings,
    (first, others): (Work, &'static [(JoinAs, Work)]),
    prepare: fn(&Endpoint),
    judge: fn(&[Vec<u8>]),
) {
    let mut builder = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS asks for a longer search.
    builder.preemption_bound.get_or_insert(1);
    builder.max_branches = 100_000;
    let scenario = move || {
        let payloads = Rc::new(std::array::from_fn(|_| UnsafeCell::new(0)));
        let peer = |endpoint| Arc::new(Peer { endpoint, payloads: Rc::clone(&payloads) });
        let own = peer(Endpoint::create(settings, (1 << 20, 1 << 30)).unwrap());
        let join = |how| match how {
            JoinAs::Channel => {
                let mut registry = Registry::lock();
                let extra = registry.join_extra(&own.endpoint.peer, Purpose::Reservations).unwrap();
                Endpoint::new(&registry, extra)
            }
            _ => own.endpoint.subscribe(matches!(how, JoinAs::Latest)),
        };
        let peers: Vec<_> = others.iter().map(|&(how, _)| peer(join(how).unwrap())).collect();
        prepare(&own.endpoint);
        judge(&modelling(&shared_words(&own.endpoint.peer.region), || {
            let threads: Vec<_> = (peers.iter().cloned().zip(others))
                .map(|(peer, (_, work))| spawn(move || work(&peer)))
                .collect();
            let mut got = vec![first(&own)];
            got.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
            got
        }));
        let in_use = own.endpoint.peer.region.blocks().filter(|(_, block)| block.is_in_use());
        // A broadcast keeps its newest message.
        assert_eq!(in_use.count(), usize::from(settings.is_broadcast));
    };
    builder.check(move || spawn(scenario).join().unwrap());
}

/// Loom's own stacks are too small.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(work).unwrap()
}

fn send<const FIRST: u8, const LAST: u8>(peer: &Peer) -> Vec<u8> {
    (FIRST..=LAST).for_each(|message| peer.put(message));
    Vec::new()
}

fn receive<const COUNT: usize>(peer: &Peer) -> Vec<u8> {
    std::iter::from_fn(|| peer.get()).take(COUNT).collect()
}

fn sorted(got: &[Vec<u8>]) -> Vec<u8> {
    let mut all = got.concat();
    all.sort_unstable();
    all
}

fn for_one_message(is_broadcast: bool) -> Settings {
    Settings { capacity: Some(PAGE), is_broadcast, ..Settings::default() }
}

#[test]
fn a_full_channel_reuses_its_blocks_and_keeps_the_order() {
    let peers = (send::<1, 2> as Work, &[(JoinAs::Channel, receive::<2> as Work)][..]);
    check(for_one_message(false), peers, |_| (), |got| assert_eq!(got[1], [1, 2]));
}

#[test]
fn two_senders_lose_nothing() {
    const OTHERS: &[(JoinAs, Work)] =
        &[(JoinAs::Channel, send::<1, 1>), (JoinAs::Channel, send::<2, 2>)];
    check(
        Settings::default(),
        (receive::<2>, OTHERS),
        |_| (),
        |got| assert_eq!(sorted(got), [1, 2]),
    );
}

#[test]
fn two_messages_wake_two_receivers() {
    const OTHERS: &[(JoinAs, Work)] =
        &[(JoinAs::Channel, receive::<1>), (JoinAs::Channel, receive::<1>)];
    check(
        Settings::default(),
        (send::<1, 2>, OTHERS),
        |_| (),
        |got| assert_eq!(sorted(got), [1, 2]),
    );
}

#[test]
fn the_lock_of_the_dead_is_taken_over() {
    let peers = (send::<1, 1> as Work, &[(JoinAs::Channel, receive::<1> as Work)][..]);
    let die_inside =
        |endpoint: &Endpoint| assert_eq!(endpoint.header().hot.lock.0.swap(DEAD, Relaxed), 0);
    check(Settings::default(), peers, die_inside, |got| assert_eq!(got[1], [1]));
}

#[test]
fn a_message_wakes_every_subscriber() {
    const OTHERS: &[(JoinAs, Work)] = &[(JoinAs::Subscriber, receive::<1> as Work); 2];
    check(
        for_one_message(true),
        (send::<1, 1>, OTHERS),
        |_| (),
        |got| assert_eq!(got[1..], [[1]; 2]),
    );
}

#[test]
fn a_slow_subscriber_holds_the_sender_back() {
    let peers = (send::<1, 2> as Work, &[(JoinAs::Subscriber, receive::<2> as Work)][..]);
    check(for_one_message(true), peers, |_| (), |got| assert_eq!(got[1], [1, 2]));
}

#[test]
fn the_latest_is_not_overwritten_while_it_is_read() {
    fn until_the_last(peer: &Peer) -> Vec<u8> {
        std::iter::from_fn(|| peer.get().filter(|&message| message != 3)).collect()
    }
    let peers = (send::<1, 3> as Work, &[(JoinAs::Latest, until_the_last as Work)][..]);
    check(for_one_message(true), peers, |_| (), |got| assert!(got[1].is_sorted_by(|a, b| a < b)));
}

/// Runs each scenario in a separate process, because loom may abort as it unwinds.
#[test]
fn weaker_orderings_are_caught() {
    for half in ["acquire", "release"] {
        for scenario in ["a_full_channel", "the_latest_is_not"] {
            let mut tests = Command::new(std::env::current_exe().unwrap());
            let run = tests.args([scenario, "--nocapture"]).env(WEAKEN, half).output().unwrap();
            let report = String::from_utf8_lossy(&run.stderr);
            let has_failed = !run.status.success() && report.contains("panicked");
            assert!(has_failed, "{scenario} passed with no {half}: {report}");
        }
    }
}
