//! Reaching NATS, and making sure of the stream.

use std::time::Duration;

use anyhow::{Context as _, ensure};
use async_nats::{
    Client, ConnectOptions,
    jetstream::{
        ContextBuilder,
        stream::{self, DiscardPolicy, Republish, StorageType, Stream},
    },
};
use turnout_model::{JetStream, NatsLogin};

use crate::transports::trust;

/// Three of these in silence end a connection.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const TIME_TO_CONNECT: Duration = Duration::from_secs(2);
/// During an election JetStream does not answer at all.
const TIME_TO_ANSWER: Duration = Duration::from_secs(3);
const BETWEEN_CONNECTS: Duration = Duration::from_millis(100);
/// Entries beyond this many are dropped from the feed, and read from the stream instead.
const FEED_CAPACITY: usize = 1024;
const SMALLEST_MAX_PAYLOAD: usize = 256 * 1024;

pub struct Subjects {
    pub entry: String,
    pub part: String,
    pub checkpoint: String,
    /// Where the stream's leader repeats each entry once it is stored.
    pub feed: String,
}

impl Subjects {
    pub fn of(stream: &str) -> Self {
        let subject = |last| format!("turnout.{stream}.{last}");
        Self {
            entry: subject("entry"),
            part: subject("part"),
            checkpoint: subject("checkpoint"),
            feed: subject("feed"),
        }
    }
}

pub async fn connect(settings: &JetStream) -> anyhow::Result<Client> {
    let (login, trust) = settings.login()?;
    let mut options = match login {
        NatsLogin::Anonymous => ConnectOptions::new(),
        NatsLogin::Password { username, password } => {
            ConnectOptions::with_user_and_password(username.into(), password.into())
        }
        NatsLogin::Token(token) => ConnectOptions::with_token(token.into()),
        NatsLogin::Nkey(seed) => ConnectOptions::with_nkey(seed.into()),
        NatsLogin::Creds(creds) => ConnectOptions::with_credentials(creds).context("cannot use creds")?,
    };
    if let Some(trust) = trust {
        options = options.tls_client_config(trust::client_config(trust)?).require_tls(true);
    }
    let client = options
        .name("turnout")
        // The NetworkPolicy and the certificates are for the URLs given, not for those that servers gossip.
        .ignore_discovered_servers()
        .ping_interval(PING_INTERVAL)
        .connection_timeout(TIME_TO_CONNECT)
        .reconnect_delay_callback(|attempts| BETWEEN_CONNECTS * attempts.saturating_sub(1).min(5) as u32)
        .subscription_capacity(FEED_CAPACITY)
        .connect(&settings.spec.urls)
        .await
        .context("cannot connect to NATS")?;
    ensure!(
        client.is_server_compatible(2, 10, 0),
        "NATS {} is too old: 2.10 is the first with `sync_interval`",
        client.server_info().version
    );
    ensure!(client.max_payload() >= SMALLEST_MAX_PAYLOAD, "NATS needs a max_payload of at least 256KB");
    Ok(client)
}

/// Makes the stream, or brings its size and replication up to date.
pub async fn stream(client: Client, settings: &JetStream, subjects: &Subjects) -> anyhow::Result<Stream> {
    let (context, name) = (ContextBuilder::new().timeout(TIME_TO_ANSWER).build(client), &settings.stream);
    let wanted = stream::Config {
        name: name.clone(),
        description: Some("The queue of a Turnout switch".into()),
        subjects: vec![subjects.entry.clone(), subjects.part.clone(), subjects.checkpoint.clone()],
        storage: StorageType::File,
        num_replicas: settings.spec.replication.into(),
        max_bytes: settings.spec.size.0.try_into()?,
        discard: DiscardPolicy::New,
        deny_delete: true,
        allow_direct: true,
        republish: Some(Republish {
            source: subjects.entry.clone(),
            destination: subjects.feed.clone(),
            headers_only: false,
        }),
        ..stream::Config::default()
    };
    let stream = context
        .get_or_create_stream(&wanted)
        .await
        .with_context(|| format!("cannot open the stream {name}"))?;
    let found = &stream.cached_info().config;
    ensure!(
        found.subjects == wanted.subjects,
        "the stream {name} is not Turnout's: name another in spec.store.jetstream.stream"
    );
    let keeps_everything =
        found.max_age.is_zero() && found.max_messages <= 0 && found.max_messages_per_subject <= 0;
    ensure!(
        keeps_everything && found.discard == DiscardPolicy::New,
        "the stream {name} has been given limits that delete messages: remove them"
    );
    // NATS meets a lower limit by deleting the oldest messages, so the stream only grows. Below zero is no limit.
    let max_bytes = if found.max_bytes < 0 { found.max_bytes } else { found.max_bytes.max(wanted.max_bytes) };
    if (found.num_replicas, found.max_bytes) != (wanted.num_replicas, max_bytes) {
        let changed = stream::Config { num_replicas: wanted.num_replicas, max_bytes, ..found.clone() };
        context.update_stream(changed).await.with_context(|| format!("cannot change the stream {name}"))?;
    }
    Ok(stream)
}
