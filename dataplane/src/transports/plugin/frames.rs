//! Frames from a plugin's socket, within the switch's memory budget.

use std::{io, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::{
    io::{AsyncReadExt, BufReader},
    net::unix::OwnedReadHalf,
    time::timeout,
};
use turnout_wire::plugin::{Frame, FrameError, PREFIX_BYTES};

use crate::{
    memory::{Reservation, time_to_send},
    switch::Switch,
};

pub(super) struct Arrival {
    /// One that cannot be decoded does not disturb the next, since its length was known.
    pub frame: Result<Frame, FrameError>,
    pub bytes: usize,
    pub memory: Reservation,
}

/// After any of these, the next frame cannot be found.
#[derive(Debug, thiserror::Error)]
pub(super) enum ReadError {
    #[error(transparent)]
    TooLarge(#[from] FrameError),
    #[error("the plugin took over {0:?} to finish a frame")]
    TooSlow(Duration),
}

/// It ends with the connection, or after an error. Being a stream, it loses nothing in a `select!`.
pub(super) type Frames = BoxStream<'static, Result<Arrival, ReadError>>;

pub(super) fn from(switch: Switch, socket: OwnedReadHalf) -> Frames {
    let frames =
        futures_util::stream::try_unfold((switch, BufReader::new(socket)), async |(switch, mut socket)| {
            Ok(read(&switch, &mut socket).await?.map(|arrival| (arrival, (switch, socket))))
        });
    frames.fuse().boxed()
}

async fn read(switch: &Switch, socket: &mut BufReader<OwnedReadHalf>) -> Result<Option<Arrival>, ReadError> {
    let mut prefix = [0; PREFIX_BYTES];
    // A Unix socket gives all that was sent before it reports an error, so that is an end like any other.
    let Ok(_) = socket.read_exact(&mut prefix).await else { return Ok(None) };
    let bytes = Frame::length(prefix)?;
    let memory = switch.memory.reserve(bytes).await;
    let (mut body, patience) = (vec![0; bytes], time_to_send(bytes));
    let read: io::Result<_> =
        timeout(patience, socket.read_exact(&mut body)).await.or(Err(ReadError::TooSlow(patience)))?;
    Ok(read.ok().map(|_| Arrival { frame: Frame::decode(&body.into()), bytes, memory }))
}
