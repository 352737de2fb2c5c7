//! JSON answers that hold messages. They count as unsent until they are written.

use std::io::{self, BufWriter, Write};

use axum::{
    body::{Body, Bytes},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use tokio::sync::mpsc;

use crate::memory::Charge;

/// A longer answer is made as it is sent, since JSON can be six times the size of a body.
const MAX_WHOLE_BYTES: usize = 12 << 20;
const CHUNK_BYTES: usize = 64 * 1024;

/// `charge` is for what `value` holds.
pub fn json(value: impl Serialize + Send + 'static, mut charge: Charge) -> Response {
    let mut text = Whole(Vec::with_capacity(charge.bytes().min(MAX_WHOLE_BYTES)));
    let body = if charge.bytes() < MAX_WHOLE_BYTES && serde_json::to_writer(&mut text, &value).is_ok() {
        charge.set(text.0.len());
        Bytes::from_owner(Charged { text: text.0, _charge: charge }).into()
    } else {
        charge.set(charge.bytes().max(MAX_WHOLE_BYTES));
        streamed(value, charge)
    };
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// It takes a thread, but the budget has room for few answers of this size.
fn streamed(value: impl Serialize + Send + 'static, charge: Charge) -> Body {
    let (chunks, mut body) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Chunks(chunks));
        // It fails only once the peer has gone.
        let _ = serde_json::to_writer(&mut out, &value).map(|()| out.flush());
        drop((value, charge));
    });
    Body::from_stream(futures_util::stream::poll_fn(move |context| body.poll_recv(context)))
}

struct Charged {
    text: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

struct Whole(Vec<u8>);

impl Write for Whole {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_WHOLE_BYTES {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Chunks(mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Ok(Bytes::copy_from_slice(chunk))).or(Err(io::ErrorKind::BrokenPipe))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
