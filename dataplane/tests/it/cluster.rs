//! A switch in a pod, with these tests in the operator's place.

use std::fs;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, ExtendedKeyUsagePurpose as Usage, IsCa, KeyPair,
};
use reqwest::{Certificate, Client, Identity, StatusCode};
use rustix::process::Signal;
use serde_json::json;
use turnout_model::{
    Key, Resources,
    push::{self, Credentials, PodState, Push},
};

use crate::support::{Server, eventually, http_client, key_of, orders, switch_secret, token_of};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// The certificate and its key.
    fn issue(&self, usage: Usage) -> [String; 2] {
        let (mut params, key) =
            (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.extended_key_usages = vec![usage];
        [params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem()]
    }

    fn client(&self, identity: Option<[String; 2]>) -> Client {
        let builder = http_client().tls_certs_only([Certificate::from_pem(self.0.pem().as_bytes()).unwrap()]);
        let identity = identity.map(|pem| Identity::from_pem(pem.concat().as_bytes()).unwrap());
        identity.into_iter().fold(builder, reqwest::ClientBuilder::identity).build().unwrap()
    }

    fn operator(&self) -> Client {
        self.client(Some(self.issue(Usage::ClientAuth)))
    }
}

struct Pod {
    server: Server,
    authority: Authority,
}

impl Pod {
    async fn start() -> Self {
        let mut pod = Self { server: Server::new(""), authority: Authority::new() };
        pod.server.source = ["--cluster", "mount"];
        pod.server.env.push(("TURNOUT_PUSH_PORT".into(), "0".into()));
        fs::create_dir(pod.server.path("mount")).unwrap();
        pod.mount(&[]);
        pod.server.run().await;
        pod
    }

    /// Mounts a new certificate, and the keys of these names as those of the SwitchSecret `shop`.
    fn mount(&self, names: &[&str]) {
        let [certificate, key] = self.authority.issue(Usage::ServerAuth);
        let credentials = Credentials { keys: resources(names).keys, ..Credentials::default() };
        for (entry, text) in [
            (push::AUTHORITY_ENTRY, self.authority.0.pem()),
            (push::CERTIFICATE_ENTRY, certificate),
            (push::PRIVATE_KEY_ENTRY, key),
            (push::CREDENTIALS_ENTRY, json!(credentials).to_string()),
        ] {
            fs::write(self.server.path("mount").join(entry), text).unwrap();
        }
    }

    fn url(&self, interface: &str, path: &str) -> String {
        format!("https://127.0.0.1:{}{path}", self.server.address(interface).port())
    }

    async fn state_for(&self, client: &Client) -> reqwest::Result<PodState> {
        client.get(self.url("push", push::PATH)).send().await?.json().await
    }

    async fn state(&self) -> PodState {
        self.state_for(&self.authority.operator()).await.unwrap()
    }

    async fn push(&self, replaces: u64, names: &[&str]) -> StatusCode {
        let push = Push { replaces, digest: names.concat(), resources: resources(names) };
        self.authority.operator().put(self.url("push", push::PATH)).json(&push).send().await.unwrap().status()
    }

    async fn accepts(&self, name: &str) -> bool {
        let request = self.authority.client(None).post(self.url("http", "/v1/publish/app:shop"));
        let status = request.bearer_auth(token_of(name)).send().await.unwrap().status();
        assert!([StatusCode::ACCEPTED, StatusCode::UNAUTHORIZED].contains(&status), "{status}");
        status == StatusCode::ACCEPTED
    }
}

fn key(name: &str) -> Key {
    Key::new(key_of(name)).unwrap()
}

fn resources(key_names: &[&str]) -> Resources {
    let mut resources =
        turnout_model::load(&[("test".to_owned(), (orders() + &switch_secret("shop")).into_bytes())])
            .unwrap();
    resources.keys.insert("shop".to_owned(), key_names.iter().map(|name| key(name)).collect());
    resources
}

#[tokio::test]
async fn before_its_first_push_a_pod_is_unready_and_refuses_everybody() {
    let pod = Pod::start().await;
    assert!(pod.server.status_page("/readyz").await.contains("waiting for a config"));
    assert!(!pod.accepts("old").await);
    assert_eq!(pod.push(0, &["old"]).await, StatusCode::OK);
    assert_eq!(pod.server.status_page("/readyz").await, "ok\n");
    assert!(pod.accepts("old").await);
}

#[tokio::test]
async fn only_the_operator_s_certificate_opens_the_push_port() {
    let pod = Pod::start().await;
    for identity in
        [None, Some(pod.authority.issue(Usage::ServerAuth)), Some(Authority::new().issue(Usage::ClientAuth))]
    {
        assert!(pod.state_for(&pod.authority.client(identity)).await.is_err());
    }
    assert_eq!(pod.state().await, PodState::default());
}

#[tokio::test]
async fn a_push_that_was_overtaken_changes_nothing() {
    let pod = Pod::start().await;
    assert_eq!(pod.push(0, &["new"]).await, StatusCode::OK);
    assert_eq!(pod.push(0, &["old"]).await, StatusCode::CONFLICT);
    assert_eq!(
        pod.state().await,
        PodState { version: 1, digest: Some("new".to_owned()), ..PodState::default() }
    );
    assert!(!pod.accepts("old").await);
}

#[tokio::test]
async fn after_a_crash_only_mounted_keys_that_the_last_push_listed_count() {
    let mut pod = Pod::start().await;
    pod.push(0, &["revoked"]).await;
    pod.push(1, &["kept", "late"]).await;
    pod.mount(&["revoked", "kept"]);
    pod.server.crash_and_restart().await;

    let state = pod.state().await;
    assert_eq!((state.version, state.digest), (2, None));
    assert!(pod.accepts("kept").await && !pod.accepts("revoked").await && !pod.accepts("late").await);
    pod.mount(&["kept", "late"]);
    eventually("the refreshed mount", async || pod.accepts("late").await.then_some(())).await;

    pod.server.end(Signal::KILL).await;
    let files =
        fs::read_dir(pod.server.path("data")).unwrap().filter_map(|file| fs::read(file.unwrap().path()).ok());
    let volume = String::from_utf8_lossy(&files.flatten().collect::<Vec<_>>()).into_owned();
    assert!(volume.contains(&key("kept").fingerprint()));
    assert!(!volume.contains(&key_of("kept")) && !volume.contains(json!(key("kept")).as_str().unwrap()));
}

#[tokio::test]
async fn the_pod_reports_who_used_an_old_key() {
    let pod = Pod::start().await;
    pod.push(0, &["new", "used", "unused"]).await;
    assert!(pod.accepts("used").await);
    let uses = pod.state().await.old_keys;
    let (used, unused) = (&uses[&key("used").fingerprint()], &uses[&key("unused").fingerprint()]);
    assert_eq!(used.peers.keys().collect::<Vec<_>>(), ["127.0.0.1"]);
    assert!(uses.len() == 2 && unused.peers.is_empty() && used.idle < unused.idle);
}

#[tokio::test]
async fn new_certificates_apply_to_both_ports_while_running() {
    let mut pod = Pod::start().await;
    let former_operator = pod.authority.issue(Usage::ClientAuth);
    pod.authority = Authority::new();
    pod.mount(&[]);
    eventually("the new authority", async || pod.state_for(&pod.authority.operator()).await.ok()).await;
    assert!(!pod.accepts("old").await);
    assert!(pod.state_for(&pod.authority.client(Some(former_operator))).await.is_err());
}
