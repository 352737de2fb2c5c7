//! Publishers and consumers for the protocols that more than one system speaks.

pub mod edri;
pub mod http;
pub mod mqtt;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// Counts acknowledgements in a task of its own, for protocols that send one for each message.
struct Acknowledgements {
    sent: usize,
    counted: watch::Receiver<usize>,
    _counting: AbortOnDropHandle<Result<()>>,
}

impl Acknowledgements {
    fn new<F: Future<Output = Result<()>> + Send + 'static>(
        count: impl FnOnce(watch::Sender<usize>) -> F,
    ) -> Self {
        let (counter, counted) = watch::channel(0);
        Self { sent: 0, counted, _counting: AbortOnDropHandle::new(tokio::spawn(count(counter))) }
    }

    /// Resolves when this many more have come.
    fn expect(&mut self, more: usize) -> impl Future<Output = Result<()>> + use<> {
        self.sent += more;
        let (sent, mut counted) = (self.sent, self.counted.clone());
        async move { counted.wait_for(|count| *count >= sent).await.map(drop).context("the connection ended") }
    }
}
