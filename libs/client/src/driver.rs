//! The task that owns a client's connection, and replaces it when it breaks.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use turnout_wire::{
    Uuid,
    link::{Load, Reply, Request, Welcome},
};

use crate::{
    Error, Status,
    client::Shared,
    net::{Connection, Heartbeat},
    session::{Command, Session},
};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    shared: Arc<Shared>,
    producer: Uuid,
    /// None once every handle is dropped.
    commands: Option<mpsc::UnboundedReceiver<Command>>,
    session: Session,
    /// When the last working connection broke. One that answers none of the waiting batches does not count.
    outage: Option<Instant>,
    /// Before the next attempt. It grows until a connection has answered a batch or lasted a while.
    pause: Duration,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, producer: Uuid, commands: mpsc::UnboundedReceiver<Command>) -> Self {
        Self {
            shared,
            producer,
            commands: Some(commands),
            session: Session::default(),
            outage: None,
            pause: Duration::ZERO,
        }
    }

    pub async fn run(mut self, first: Option<(Connection, Welcome)>) {
        let result = self.keep_connected(first).await;
        // Set before the session is dropped, since its waiters then look here for the reason.
        self.shared.status.send_replace(Status::Closed(result));
        self.shared.window.close();
    }

    async fn keep_connected(&mut self, mut opened: Option<(Connection, Welcome)>) -> Result<(), Error> {
        loop {
            if let Some((connection, welcome)) = opened.take() {
                self.session.connect(welcome);
                self.shared.welcome.send_replace(Some(welcome));
                self.shared.status.send_replace(Status::Connected);
                match self.serve(connection, welcome).await {
                    Ok(()) => {}
                    Err(error) if error.is_final() => return Err(error),
                    Err(error) => {
                        tracing::warn!(%error, "lost the connection to the switch");
                        self.session.disconnect();
                        self.shared.status.send_replace(Status::Connecting(Some(error)));
                    }
                }
            }
            if let Some(result) = self.session.closed() {
                return result;
            }
            opened = self.reconnect().await?;
        }
    }

    /// Returns `Ok` once the session has closed.
    async fn serve(&mut self, mut connection: Connection, welcome: Welcome) -> Result<(), Error> {
        let server = self.shared.options.borrow().server.clone();
        let broken = |cause| Error::connection(&server, cause);
        let mut heartbeat = Heartbeat::new(welcome.heartbeat);
        let Connection { reader, writer } = &mut connection;
        loop {
            if !self.session.is_publishing() {
                self.outage = None;
            }
            self.session.write(writer);
            if self.session.closed().is_some() {
                // All is answered by now, so a failure here loses nothing.
                timeout(GOODBYE_TIMEOUT, connection.close()).await.ok();
                return Ok(());
            }
            tokio::select! {
                reply = reader.receive() => {
                    let reply = reply.map_err(broken)?;
                    match reply {
                        Reply::Outcomes { .. } => (self.outage, self.pause) = (None, Duration::ZERO),
                        Reply::Welcome(limits) => self.shared.welcome.send_modify(|known| *known = Some(limits)),
                        _ => {}
                    }
                    self.session.reply(reply)?;
                }
                flushed = writer.flush(), if !writer.is_flushed() => flushed.map_err(broken)?,
                () = self.take_commands() => {}
                () = heartbeat.tick() => {
                    heartbeat.check(reader.bytes_read()).map_err(broken)?;
                    self.pause = Duration::ZERO;
                    if writer.is_flushed() {
                        writer.queue(&Request::Heartbeat);
                    }
                }
            }
        }
    }

    /// Returns `None` if the session closes first.
    async fn reconnect(&mut self) -> Result<Option<(Connection, Welcome)>, Error> {
        let after = self.shared.options.borrow().give_up_after;
        loop {
            let outage = self.outage.get_or_insert_with(Instant::now).elapsed();
            let mut patience = pin!(sleep(after.saturating_sub(outage)));
            // Spread out, so that a restarted switch does not meet all its clients at once.
            let pause = self.pause.mul_f64(rand::random_range(0.5..1.0));
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            let (shared, producer) = (self.shared.clone(), self.producer);
            let mut attempt = Box::pin(async move {
                sleep(pause).await;
                let options = shared.options.borrow().clone();
                options.open(producer).await
            });
            let error = loop {
                tokio::select! {
                    opened = &mut attempt => match opened {
                        Ok(opened) => return Ok(Some(opened)),
                        Err(error) => break error,
                    },
                    () = &mut patience => return Err(Error::GaveUp { after, cause: self.last_failure().into() }),
                    () = self.take_commands() => if self.session.closed().is_some() {
                        return Ok(None);
                    },
                }
            };
            tracing::debug!(%error, "cannot connect to the switch");
            self.shared.status.send_replace(Status::Connecting(Some(error)));
        }
    }

    fn last_failure(&self) -> Error {
        match &*self.shared.status.borrow() {
            Status::Connecting(Some(error)) => error.clone(),
            _ => Error::Unreachable {
                server: self.shared.options.borrow().server.clone(),
                cause: Arc::new(std::io::ErrorKind::TimedOut.into()),
            },
        }
    }

    /// Takes all that is waiting at once, which is how single messages become batches.
    async fn take_commands(&mut self) {
        let Some(commands) = &mut self.commands else { return std::future::pending().await };
        let mut taken = Vec::new();
        if commands.recv_many(&mut taken, Load::MAX_MESSAGES).await == 0 {
            self.commands = None;
            taken.push(Command::Close);
        }
        taken.into_iter().for_each(|command| self.session.command(command));
    }
}
