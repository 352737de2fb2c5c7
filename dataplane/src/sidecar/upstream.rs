//! The sidecar's way to the switch: the credentials as their files have them now, and a client that uses them.

use std::{fs, sync::Arc, time::Duration};

use prometheus::{IntCounter, IntGauge};
use tokio::{sync::watch, time::sleep};
use turnout_client::{Client, Options, Status};
use turnout_wire::{Code, Fault};

use crate::{cli::connect::Connect, metrics::Metrics, watch::FileWatch};

const PAUSE_BEFORE_NEW_CLIENT: Duration = Duration::from_millis(100);

pub struct Upstream {
    options: watch::Sender<Options>,
    /// Replaced after a rotation, or when it has given up. An old one lasts until its leases are settled.
    client: watch::Sender<Client>,
    /// Why the switch is out of reach, if it is.
    trouble: watch::Sender<Option<String>>,
    max_message: watch::Sender<Option<usize>>,
    /// How long a request waits for the switch.
    pub patience: Duration,
    connected: IntGauge,
    timeouts: IntCounter,
}

impl Upstream {
    pub fn start(connect: &Connect, metrics: &Metrics) -> anyhow::Result<Arc<Self>> {
        let files = FileWatch::new(&connect.files())?;
        let (content, options, new) = (read_all(connect), connect.options()?, &metrics.family);
        options.check()?;
        let upstream = Arc::new(Self {
            patience: options.give_up_after,
            client: watch::Sender::new(Client::start(options.clone())),
            options: watch::Sender::new(options),
            trouble: watch::Sender::new(Some("still connecting".into())),
            max_message: watch::Sender::default(),
            connected: new.gauge("sidecar_connected", "1 while the sidecar is connected to its switch"),
            timeouts: new.counter(
                "sidecar_timeouts_total",
                "Requests that failed because the switch stayed out of reach",
            ),
        });
        tokio::spawn(upstream.clone().keep_a_client());
        tokio::spawn(upstream.clone().follow_files(
            connect.clone(),
            files,
            content,
            metrics.reload_failures.clone(),
        ));
        Ok(upstream)
    }

    pub fn options(&self) -> watch::Receiver<Options> {
        self.options.subscribe()
    }

    pub fn clients(&self) -> watch::Receiver<Client> {
        self.client.subscribe()
    }

    /// The switch's, once it has been reached.
    pub fn max_message(&self) -> watch::Receiver<Option<usize>> {
        self.max_message.subscribe()
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().clone()
    }

    /// Waits until the switch is there.
    pub async fn connected(&self) -> Client {
        let mut trouble = self.trouble.subscribe();
        loop {
            let client = self.client.borrow().clone();
            if matches!(*client.status().borrow(), Status::Connected) || trouble.changed().await.is_err() {
                return client;
            }
        }
    }

    /// Counts a request that has waited long enough. `consequence` ends the sentence that it is told.
    pub fn time_out(&self, consequence: &str) -> Fault {
        self.timeouts.inc();
        let (waited, cause) = (humantime::format_duration(self.patience), self.trouble());
        let cause = cause.as_deref().unwrap_or("it is connected, but slow");
        Fault::new(
            Code::Unavailable,
            format!("the switch did not answer within {waited} ({cause}); {consequence}"),
        )
    }

    /// Waits for settlements to reach the switch.
    pub async fn close(&self) {
        let client = self.client.borrow().clone();
        if self.trouble().is_none()
            && let Err(error) = client.close().await
        {
            tracing::warn!(%error, "the connection to the switch did not close cleanly");
        }
    }

    async fn keep_a_client(self: Arc<Self>) {
        let mut options = self.options();
        loop {
            let client = self.client.borrow().clone();
            let (mut status, mut welcome) = (client.status(), client.welcome());
            loop {
                let max_message = welcome.borrow_and_update().map(|welcome| welcome.max_message);
                if max_message.is_some() && max_message != *self.max_message.borrow() {
                    self.max_message.send_replace(max_message);
                }
                let current = status.borrow_and_update().clone();
                match current {
                    Status::Connected => self.report(None),
                    Status::Connecting(Some(error)) => self.report(Some(error.to_string())),
                    Status::Connecting(None) => {}
                    Status::Closed(Ok(())) => return,
                    Status::Closed(Err(error)) => {
                        self.report(self.trouble().or(Some(error.to_string())));
                        break sleep(PAUSE_BEFORE_NEW_CLIENT).await;
                    }
                }
                tokio::select! {
                    _ = status.changed() => {}
                    _ = welcome.changed() => {}
                    _ = options.changed() => break,
                }
            }
            let options = options.borrow_and_update().clone();
            renew(&client, &options);
            self.client.send_replace(Client::start(options));
        }
    }

    fn report(&self, trouble: Option<String>) {
        self.connected.set(trouble.is_none().into());
        if self.trouble.send_replace(trouble.clone()) != trouble {
            match trouble {
                None => tracing::info!("connected to the switch"),
                Some(cause) => tracing::warn!(cause, "the switch is out of reach"),
            }
        }
    }

    async fn follow_files(
        self: Arc<Self>,
        connect: Connect,
        mut files: FileWatch,
        mut known: Content,
        failures: IntCounter,
    ) {
        loop {
            files.changed().await;
            let content = read_all(&connect);
            if std::mem::replace(&mut known, content) == known {
                continue;
            }
            match connect.options() {
                Ok(options) => {
                    self.options.send_replace(options);
                    tracing::info!("credentials reloaded");
                }
                Err(error) => {
                    failures.inc();
                    tracing::error!(error = format!("{error:#}"), "keeping the old credentials");
                }
            }
        }
    }
}

type Content = Vec<Option<Vec<u8>>>;

fn read_all(connect: &Connect) -> Content {
    connect.files().iter().map(|path| fs::read(path).ok()).collect()
}

/// So that a client which is being replaced can still reconnect, to finish what it has begun.
pub fn renew(client: &Client, options: &Options) {
    options.key.iter().for_each(|key| client.set_key(key.clone()));
    options.authority.iter().for_each(|authority| client.set_authority(authority.clone()));
}
