//! The admin API from the other side.

use std::{io::ErrorKind, path::Path, pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{Stream, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish};
use reqwest::{Method, RequestBuilder, Response, Url, header::ACCEPT};
use serde::{Serialize, de::DeserializeOwned};
use sse_stream::SseByteStream;
use tokio::net::UnixStream;
use turnout_wire::Fault;

use crate::admin::socket::{self, ShortPath};

const LOST: &str = "lost the connection to the switch";
/// A request that takes longer shows that it is still waiting.
const PROMPT: Duration = Duration::from_secs(1);

pub struct Client {
    http: reqwest::Client,
    _socket: ShortPath,
}

impl Client {
    pub async fn connect(data_dir: &Path) -> Result<Self> {
        let probe = async {
            let socket = ShortPath::new(&data_dir.join(socket::NAME))?;
            UnixStream::connect(&socket.path).await.map(|_| socket)
        };
        let place = data_dir.display();
        let socket = probe.await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no switch is running in {place}: start one with `turnout serve`, or pass the --data-dir of \
                 one that runs"
            ),
            ErrorKind::PermissionDenied => {
                anyhow!("only the user that runs the switch in {place} may ask it")
            }
            _ => anyhow!("cannot reach a switch in {place}: {error}"),
        })?;
        // The builder wants a provider even where there is no TLS.
        let _ = (*turnout_client::net::crypto_provider()).clone().install_default();
        let http = reqwest::Client::builder().unix_socket(&*socket.path).tls_certs_only([]).build()?;
        Ok(Self { http, _socket: socket })
    }

    /// `path` is what follows `/v1/`, a segment at a time.
    fn request(&self, method: Method, path: &[&str], query: &impl Serialize) -> RequestBuilder {
        let mut url = Url::parse("http://localhost/v1").expect("the URL is valid");
        url.path_segments_mut().expect("the URL has a path").extend(path);
        self.http.request(method, url).query(query)
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T> {
        json(self.request(Method::GET, path, query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        json(self.request(Method::POST, path, &()).json(body)).await
    }

    /// Each server-sent event's name and data.
    pub async fn events<Q: Serialize>(
        &self,
        method: Method,
        path: &[&str],
        query: &Q,
    ) -> Result<impl Stream<Item = Result<(String, String)>> + use<Q>> {
        let response = send(self.request(method, path, query).header(ACCEPT, "text/event-stream")).await?;
        let events = SseByteStream::new(response.bytes_stream()).map_err(|_| anyhow!(LOST));
        Ok(events.try_filter_map(async |event| Ok(event.event.zip(event.data))))
    }
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(reqwest::Error::without_url).context(LOST)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let fault = response.json::<Fault>().await;
    Err(fault.map_or_else(|_| anyhow!("the switch answered {status}"), |fault| anyhow!(fault.message)))
}

async fn json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    let mut answer = pin!(async { send(request).await?.bytes().await.context(LOST) });
    let body = match tokio::time::timeout(PROMPT, &mut answer).await {
        Ok(body) => body,
        Err(_) => {
            let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
            spinner.set_message("waiting for the switch");
            spinner.enable_steady_tick(Duration::from_millis(100));
            answer.await
        }
    };
    serde_json::from_slice(&body?).context("cannot read the switch's answer; is it another version?")
}
