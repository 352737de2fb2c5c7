//! Appending to the stream and reading from it, through elections and lost connections.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use async_nats::{
    Client, HeaderMap, Request, Subscriber,
    header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE,
    jetstream::{
        ErrorCode,
        publish::PublishAck,
        response::Response,
        stream::{DirectGetErrorKind, LastRawMessageErrorKind, Stream},
    },
};
use futures_util::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};
use turnout_model::JetStream;
use turnout_wire::Bytes;

use super::{
    Error, Result,
    connect::{self, Subjects},
    entry::{Envelope, Extent, Header, Position, Stowage},
};

/// How long a request is repeated. Past this, clients are better off at another replica, or told.
pub const PATIENCE: Duration = Duration::from_secs(6);
/// A request that is not answered by then is sent again, though its answer still counts.
const BEFORE_REPEATING: Duration = Duration::from_millis(700);
const BEFORE_REPEATING_A_PART: Duration = Duration::from_secs(3);
const AFTER_A_FAILURE: Duration = Duration::from_millis(100);
/// Our server may be the one that is cut off from the rest.
const BEFORE_CHANGING_SERVERS: Duration = Duration::from_millis(1500);
/// Every replica is sent all of an entry, and of the parts only those that it reads.
const INLINE_BYTES: usize = 48 * 1024;
const PART_BYTES: usize = 512 * 1024;
const PARTS_IN_FLIGHT: usize = 4;
const READS_IN_FLIGHT: usize = 16;
const CACHE_BYTES: usize = 32 << 20;

/// The end of one try: an answer, or why to try again.
type Try<T> = std::result::Result<Result<T>, String>;

pub struct Journal {
    client: Client,
    stream: Stream,
    subjects: Subjects,
    /// When a write last succeeded, or the server was changed.
    progress: Mutex<Instant>,
    cache: Mutex<Cache>,
}

/// The latest messages written or read. Those of the stream never change.
#[derive(Default)]
struct Cache {
    payloads: BTreeMap<Position, Bytes>,
    order: std::collections::VecDeque<Position>,
    bytes: usize,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Journal {
    /// Also returns the feed of new entries, which may miss some.
    pub async fn open(settings: &JetStream) -> Result<(Arc<Self>, Subscriber)> {
        let open = async {
            let (client, subjects) = (connect::connect(settings).await?, Subjects::of(&settings.stream));
            let feed = client.subscribe(subjects.feed.clone()).await?;
            let stream = connect::stream(client.clone(), settings, &subjects).await?;
            let (progress, cache) = (Mutex::new(Instant::now()), Mutex::default());
            anyhow::Ok((Arc::new(Self { client, stream, subjects, progress, cache }), feed))
        };
        open.await.map_err(|error| Error::Unusable(format!("{error:#}")))
    }

    /// The last position when the journal was opened.
    pub fn end_at_opening(&self) -> Position {
        self.stream.cached_info().state.last_sequence
    }

    async fn persist<T, F: Future<Output = Try<T>>>(
        &self,
        repeat: Duration,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let started = Instant::now();
        let (mut tries, mut next) = (FuturesUnordered::from_iter([attempt()]), started + repeat);
        let mut cause = "no answer".to_owned();
        loop {
            tokio::select! {
                biased;
                Some(tried) = tries.next() => match tried {
                    Ok(answer) => return answer,
                    Err(why) => (cause, next) = (why, next.min(Instant::now() + AFTER_A_FAILURE)),
                },
                () = sleep_until(started + PATIENCE) => return Err(Error::Unreachable(cause)),
                () = sleep_until(next) => {
                    self.change_server_if_stuck(started).await;
                    tries.push(attempt());
                    next = Instant::now() + repeat;
                }
            }
        }
    }

    async fn change_server_if_stuck(&self, since: Instant) {
        let is_connected = self.client.connection_state() == async_nats::connection::State::Connected;
        if is_connected && locked(&self.progress).max(since).elapsed() >= BEFORE_CHANGING_SERVERS {
            *locked(&self.progress) = Instant::now();
            let _ = tokio::time::timeout(AFTER_A_FAILURE, self.client.force_reconnect()).await;
        }
    }

    /// Returns once a quorum has the message. It may be stored more than once.
    async fn append(
        &self,
        subject: &str,
        payload: Bytes,
        headers: Option<HeaderMap>,
    ) -> Result<Option<Position>> {
        let repeat = if subject == self.subjects.part { BEFORE_REPEATING_A_PART } else { BEFORE_REPEATING };
        let attempt = || async {
            let request = Request { headers: headers.clone(), ..Request::new().payload(payload.clone()) };
            let answer = self.client.send_request(subject.to_owned(), request).await;
            let answer = answer.map_err(|error| error.to_string())?;
            match serde_json::from_slice(&answer.payload).map_err(|error| error.to_string())? {
                Response::Ok(PublishAck { sequence, .. }) => Ok(Ok(Some(sequence))),
                Response::Err { error } if error.error_code() == ErrorCode::STREAM_WRONG_LAST_SEQUENCE => {
                    Ok(Ok(None))
                }
                Response::Err { error } => Err(error.to_string()),
            }
        };
        self.persist(repeat, attempt).await.inspect(|_| *locked(&self.progress) = Instant::now())
    }

    async fn append_always(&self, subject: &str, payload: Bytes) -> Result<Position> {
        let refused = || Error::Unusable("JetStream refused an unconditional write as out of order".into());
        self.append(subject, payload, None).await?.ok_or_else(refused)
    }

    async fn stow(&self, content: Bytes) -> Result<(Stowage, Bytes)> {
        if content.len() <= INLINE_BYTES {
            return Ok((Stowage::Inline(content.len() as u32), content));
        }
        let size = PART_BYTES.min(self.client.max_payload()).max(INLINE_BYTES);
        let parts: Vec<_> = content.chunks(size).map(|part| content.slice_ref(part)).collect();
        // A cached part keeps all of the content in memory.
        let is_cached = content.len() <= CACHE_BYTES / 2;
        let written = futures_util::stream::iter(parts).map(|part| async move {
            let at = self.append_always(&self.subjects.part, part.clone()).await?;
            let extent = Extent { at, offset: 0, length: part.len() as u32 };
            if is_cached {
                self.remember(at, part);
            }
            Ok(extent)
        });
        Ok((Stowage::Parts(written.buffered(PARTS_IN_FLIGHT).try_collect().await?), Bytes::new()))
    }

    async fn seal(&self, header: Header, ops: Bytes, cargo: Bytes) -> Result<Bytes> {
        let ((ops, inline_ops), (cargo, inline_cargo)) = tokio::try_join!(self.stow(ops), self.stow(cargo))?;
        Ok(Envelope { header, ops, cargo }.seal([&inline_ops, &inline_cargo]))
    }

    pub async fn write_entry(&self, header: Header, ops: Bytes, cargo: Bytes) -> Result<Position> {
        self.append_always(&self.subjects.entry, self.seal(header, ops, cargo).await?).await
    }

    /// Says whether it was written, which it is only if the latest checkpoint is still that at `replaces`.
    pub async fn write_checkpoint(&self, header: Header, books: Bytes, replaces: Position) -> Result<bool> {
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, replaces.to_string());
        let sealed = self.seal(header, books, Bytes::new()).await?;
        Ok(self.append(&self.subjects.checkpoint, sealed, Some(headers)).await?.is_some())
    }

    pub async fn latest_checkpoint(&self) -> Result<Option<(Position, Bytes)>> {
        let attempt = || async {
            match self.stream.get_last_raw_message_by_subject(&self.subjects.checkpoint).await {
                Ok(message) => Ok(Ok(Some((message.sequence, message.payload)))),
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(Ok(None)),
                Err(error) => Err(error.to_string()),
            }
        };
        self.persist(BEFORE_REPEATING, attempt).await
    }

    pub async fn purge_below(&self, floor: Position) -> Result<()> {
        let attempt = || async {
            self.stream.purge().sequence(floor).await.map(|_| Ok(())).map_err(|error| error.to_string())
        };
        self.persist(BEFORE_REPEATING_A_PART, attempt).await
    }

    /// A message of the stream, and whether it is an entry.
    async fn get(&self, at: Position) -> Result<(bool, Bytes)> {
        let attempt = || async {
            let message = match self.stream.direct_get(at).await {
                Ok(message) => message,
                // Any server may have answered, and only the leader is sure to be up to date.
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => {
                    match self.stream.get_raw_message(at).await {
                        Ok(message) => message,
                        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                            return Ok(Err(Error::Gone(at)));
                        }
                        Err(error) => return Err(error.to_string()),
                    }
                }
                Err(error) => return Err(error.to_string()),
            };
            Ok(Ok((*message.subject == *self.subjects.entry, message.payload)))
        };
        self.persist(BEFORE_REPEATING, attempt).await
    }

    /// The entries at these positions. It looks at every one, so none can have been purged unnoticed.
    pub fn entries(
        self: Arc<Self>,
        positions: std::ops::RangeInclusive<Position>,
    ) -> impl futures_util::Stream<Item = Result<(Position, Bytes)>> {
        let reads = futures_util::stream::iter(positions).map(move |at| {
            let journal = self.clone();
            async move { journal.get(at).await.map(|(is_entry, payload)| is_entry.then_some((at, payload))) }
        });
        reads.buffered(READS_IN_FLIGHT).try_filter_map(|entry| std::future::ready(Ok(entry)))
    }

    pub fn remember(&self, at: Position, payload: Bytes) {
        let mut cache = locked(&self.cache);
        let cost = |payload: &Bytes| payload.len() + 256;
        if !cache.payloads.contains_key(&at) {
            cache.bytes += cost(&payload);
            cache.order.push_back(at);
            cache.payloads.insert(at, payload);
        }
        while cache.bytes > CACHE_BYTES
            && let Some(oldest) = cache.order.pop_front()
        {
            cache.bytes -= cache.payloads.remove(&oldest).as_ref().map_or(0, cost);
        }
    }

    /// Reads all of the stream's messages that these extents lie in. Those that are gone are left out.
    pub async fn fetch(&self, extents: &[Extent]) -> Result<Fetched> {
        let (mut fetched, mut missing) = (BTreeMap::new(), std::collections::BTreeSet::new());
        {
            let cache = locked(&self.cache);
            for at in extents.iter().map(|extent| extent.at) {
                match cache.payloads.get(&at) {
                    Some(payload) => drop(fetched.entry(at).or_insert_with(|| payload.clone())),
                    None => drop(missing.insert(at)),
                }
            }
        }
        let reads = futures_util::stream::iter(missing).map(|at| async move { (at, self.get(at).await) });
        let mut reads = reads.buffer_unordered(READS_IN_FLIGHT);
        while let Some((at, read)) = reads.next().await {
            match read {
                Ok((_, payload)) => {
                    self.remember(at, payload.clone());
                    fetched.insert(at, payload);
                }
                Err(Error::Gone(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Fetched(fetched))
    }

    pub async fn read(&self, extents: &[Extent]) -> Result<Bytes> {
        self.fetch(extents).await?.join(extents).map_err(Error::Gone)
    }
}

#[derive(Default)]
pub struct Fetched(pub BTreeMap<Position, Bytes>);

impl Fetched {
    /// The bytes in `extents`, or the first position at which they are missing.
    pub fn join(&self, extents: &[Extent]) -> std::result::Result<Bytes, Position> {
        let piece = |&Extent { at, offset, length }: &Extent| {
            let payload = self.0.get(&at).ok_or(at)?;
            Ok(payload.slice_ref(payload.get(offset as usize..offset as usize + length as usize).ok_or(at)?))
        };
        match extents {
            [only] => piece(only),
            _ => Ok(extents
                .iter()
                .map(piece)
                .collect::<std::result::Result<Vec<Bytes>, Position>>()?
                .concat()
                .into()),
        }
    }
}
