//! Spanner's channel behind a proxy.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_util::client::proxy::matcher::Matcher;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use spanferry::internal::db::spanner::channel::Channel;
use spanferry::internal::db::spanner::proxy::Route;
use spanferry::internal::db::target::TargetError;

use crate::support::http::{Request, reply};
use crate::support::{Project, Spanner, block_on, free_port, program};

/// An HTTP/2 server with a certificate for `spanner.test`, behind a proxy that leads only to it.
struct Network {
    server: SocketAddr,
    certificate: CertificateDer<'static>,
    proxy: SocketAddr,
    requests: Receiver<String>,
}

impl Network {
    fn start() -> Self {
        Self::offering(true)
    }

    fn offering(offers_h2: bool) -> Self {
        let keys = Project::new();
        let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -addext subjectAltName=DNS:spanner.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
            -keyout key.pem -out cert.pem";
        let mut openssl = Command::new(program("openssl"));
        let made = openssl.args(words.split(' ')).current_dir(keys.folder()).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let certificate = CertificateDer::from_pem_file(keys.path("cert.pem")).unwrap();
        let server = block_on(serve(&keys, offers_h2));
        let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
        let proxy = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let request = Request::read(&client).unwrap();
                let wanted = format!("Basic {}", BASE64_STANDARD.encode("me:s3cret/@"));
                let is_known = request.header("proxy-authorization") == Some(&wanted);
                _ = sender.send(request.line);
                if !is_known {
                    _ = client.write_all(reply(407, "", "").as_bytes());
                    continue;
                }
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                let server = TcpStream::connect(server).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    std::thread::spawn(move || std::io::copy(&mut from, &mut to));
                }
            }
        });
        Self { server, certificate, proxy, requests }
    }

    /// Makes one call.
    fn call(&self, url: &str, proxies: &Matcher) -> Result<(), String> {
        let mut roots = RootCertStore::empty();
        roots.add(self.certificate.clone()).unwrap();
        let route = Route::to(url.parse().unwrap(), proxies, roots).unwrap();
        let reply = block_on(async {
            let (channel, deadline) = (Channel::new(route, 1 << 16), Duration::from_secs(9));
            channel
                .call("/any", Default::default(), deadline, Default::default())
                .await?
                .next()
                .await
        });
        reply.map(|message| assert_eq!(message, None)).map_err(|status| format!("{status:?}"))
    }
}

async fn serve(keys: &Project, offers_h2: bool) -> SocketAddr {
    let chain = vec![CertificateDer::from_pem_file(keys.path("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(keys.path("key.pem")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut tls = tls.with_single_cert(chain, key).unwrap();
    tls.alpn_protocols.extend(offers_h2.then(|| b"h2".into()));
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(socket) = acceptor.accept(socket).await else { continue };
            tokio::spawn(async move {
                let Ok(mut connection) = h2::server::handshake(socket).await else { return };
                while let Some(Ok((_, mut reply))) = connection.accept().await {
                    _ = reply.send_response(
                        http::Response::builder().header("grpc-status", "0").body(()).unwrap(),
                        true,
                    );
                }
            });
        }
    });
    address
}

fn through(proxy: &str) -> Matcher {
    Matcher::builder().https(proxy).build()
}

#[test]
#[ignore = "needs openssl"]
fn a_call_goes_through_the_proxy_unless_it_stays_on_this_machine() {
    let network = Network::start();
    let proxies = through(&format!("http://me:s3cret%2F%40@{}", network.proxy));
    network.call("https://spanner.test", &proxies).unwrap();
    network.call(&format!("https://{}", network.server), &proxies).unwrap();
    assert_eq!(network.requests.try_iter().collect::<Vec<_>>(), ["CONNECT spanner.test:443"]);
}

#[test]
#[ignore = "needs openssl"]
fn a_failure_names_the_proxy_and_not_its_password() {
    let network = Network::start();
    for (proxy, cause) in [
        (format!("http://me:s3cret@{}", network.proxy), "authorization required"),
        (format!("http://me:s3cret@x-s3cret@{}", network.proxy), "authorization required"),
        (format!("me:s3cret@127.0.0.1:{}", free_port()), "refused"),
    ] {
        let error = network.call("https://spanner.test", &through(&proxy)).unwrap_err();
        assert!(error.contains(cause) && error.contains("check HTTPS_PROXY"), "{error}");
        assert!(!error.contains("s3cret"), "{error}");
    }
}

#[test]
#[ignore = "needs openssl"]
fn a_server_without_http_2_or_with_another_name_is_refused() {
    let (old, direct) = (Network::offering(false), Matcher::builder().build());
    let error = old.call(&format!("https://{}", old.server), &direct).unwrap_err();
    assert!(error.contains("does not offer HTTP/2"), "{error}");
    let network = Network::start();
    let proxies = through(&format!("http://me:s3cret%2F%40@{}", network.proxy));
    let error = network.call("https://other.test", &proxies).unwrap_err();
    assert!(error.contains("not valid for name"), "{error}");
}

/// A proxy that cannot be used shows which addresses would go to it, without a connection.
#[test]
fn the_proxy_is_left_out_for_listed_hosts_and_emulators() {
    let proxies = Matcher::builder().all("socks5://me:s3cret@127.0.0.1:1").no(".near.test").build();
    let route =
        |url: &str| Route::to(url.parse().unwrap(), &proxies, RootCertStore::empty()).map(drop);
    for url in ["https://a.near.test", "http://emulator.test", "https://localhost", "https://[::1]"]
    {
        route(url).unwrap();
    }
    let Err(TargetError::Settings(why)) = route("https://far.test") else { panic!("it is direct") };
    assert!(why.contains("SOCKS") && !why.contains("s3cret"), "{why}");
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn the_binary_reaches_an_emulator_whatever_the_proxy() {
    let database = Spanner::create("CREATE TABLE t (id INT64) PRIMARY KEY (id)");
    let closed = format!("http://127.0.0.1:{}", free_port());
    let project = Project::new().with_spanner(&database).env("NO_PROXY", "");
    let project = project.env("HTTPS_PROXY", &closed).env("HTTP_PROXY", &closed);
    let refusal = project.run(&["selftest", &database.path]).expect(2).stderr;
    assert!(refusal.contains("the database holds t,"), "{refusal}");
}
