//! A client of an MQTT broker, for 3.1.1 and 5, at QoS 1 with a persistent session.
//!
//! `broker` dials, `connection` moves the bytes, and `codec` makes both versions look like MQTT 5. A
//! `session` joins that to the engine: `intake` commits what arrives, `outbox` publishes deliveries,
//! `subscriptions` follows the Routes, and `echoes` recognises our own publishes on 3.1.1.
//!
//! Only the packets come from a library. MQTT clients keep and resend publishes by themselves, whereas
//! here the queue alone must decide what is sent again, and when.

mod broker;
mod codec;
mod connection;
mod echoes;
mod intake;
mod outbox;
mod session;
mod subscriptions;
mod translate;

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use turnout_model::{MqttSpec, Transport};

use self::{broker::Broker, outbox::Suspects, session::Session};
use super::presence::{Backoff, TransportUp};
use crate::{followers::Follower, switch::Switch};

/// A session that ends sooner does not reset the backoff, or two clients with one id would fight flat out.
const STEADY: Duration = Duration::from_secs(10);

/// A config waits for the first try at the broker, and from then on only while there is a session.
pub fn run(
    switch: Switch,
    transport: Transport,
    spec: MqttSpec,
    stop: CancellationToken,
) -> impl Future<Output = anyhow::Result<()>> {
    let first_try = switch.followers.join();
    keep_up(switch, transport, spec, first_try, stop)
}

async fn keep_up(
    switch: Switch,
    transport: Transport,
    spec: MqttSpec,
    first_try: Follower,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let broker = Broker::new(&transport, &spec)?;
    let mut up = TransportUp::new(&switch.metrics, &transport.name);
    let (mut backoff, mut suspects) = (Backoff::default(), Suspects::default());
    let mut first_try = Some(first_try);
    while let Some(opened) = stop.run_until_cancelled(Session::open(&switch, &broker)).await {
        drop(first_try.take());
        let began = Instant::now();
        let ended = match opened {
            Ok(session) => session.run(&mut up, &mut suspects, &stop).await,
            Err(error) => Err(error),
        };
        if let Err(error) = ended {
            up.down(error);
        }
        if began.elapsed() >= STEADY {
            backoff = Backoff::default();
        }
        stop.run_until_cancelled(sleep(backoff.next_wait())).await;
    }
    Ok(())
}
