//! The protocol itself, mostly against a server that does as it is told.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::pbkdf2::{self, PBKDF2_HMAC_SHA512};
use aws_lc_rs::signature::Ed25519KeyPair;
use spanferry::internal::db::driver::{
    Column, Driver, FirstRows, KeyRange, Page, SecretUrl, Settings, Table, Tls, TlsMode,
};
use spanferry::internal::db::mysql;
use spanferry::internal::model::{ErrorClass, Fault, KeyPart, Row, Value};

use super::server::{MYSQL, Server};
use crate::support::{block_on, wait_for};

on_both_servers!(a_pooled_connection_that_was_killed_is_replaced);

const FULL: usize = 0xFF_FFFF;
const OK: &[u8] = &[0, 0, 0, 2, 0, 0, 0];
const EOF: &[u8] = &[0xFE, 0, 0, 2, 0];
/// Of 32 bytes, so that MariaDB's ed25519 key is the standard one.
const PASSWORD: &str = "0123456789abcdef0123456789abcdef";

/// The server's end of a connection.
struct Peer(TcpStream);

impl Peer {
    fn send(&mut self, number: u8, bodies: &[&[u8]]) -> io::Result<()> {
        self.0.write_all(&framed(number, bodies))
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut header = [0; 4];
        self.0.read_exact(&mut header)?;
        let mut body = vec![0; u32::from_le_bytes([header[0], header[1], header[2], 0]) as usize];
        self.0.read_exact(&mut body).map(|()| body)
    }

    /// Offers no TLS and no `CLIENT_DEPRECATE_EOF`, and gives the client's response.
    fn greet(&mut self) -> io::Result<Vec<u8>> {
        let start = b"\x0a8.0.0\0\x01\0\0\0aaaaaaaa\0\xff\xf7\x2d\x02\0\x0f\0\x15";
        self.send(
            0,
            &[&[&start[..], &[0; 10], b"aaaaaaaaaaaa\0mysql_native_password\0"].concat()],
        )?;
        self.receive()
    }

    /// Accepts the login by a packet of that number, and all commands until one is to be executed.
    fn accept(&mut self, number: u8) -> io::Result<()> {
        const PREPARE: u8 = 0x16;
        const EXECUTE: u8 = 0x17;
        self.send(number, &[OK])?;
        loop {
            match self.receive()?[0] {
                PREPARE => self.send(1, &[&[0; 12]])?,
                EXECUTE => return Ok(()),
                _ => self.send(1, &[OK])?,
            }
        }
    }

    fn answer(&mut self, reply: &[u8]) -> io::Result<()> {
        self.greet()?;
        self.accept(2)?;
        self.0.write_all(reply)
    }
}

fn framed(first: u8, bodies: &[&[u8]]) -> Vec<u8> {
    let end = |body: &[u8]| body.len().is_multiple_of(FULL).then_some(&[][..]);
    let parts = bodies.iter().flat_map(|body| body.chunks(FULL).chain(end(body)));
    let packet =
        |(part, number): (&[u8], u8)| [&part.len().to_le_bytes()[..3], &[number], part].concat();
    Vec::from_iter(parts.zip(first..).map(packet)).concat()
}

/// A result of an `INT` and a `BLOB`.
fn result(rows: &[Vec<u8>], end: &[u8]) -> Vec<u8> {
    let field = |kind| [&b"\x03def\0\0\0\x01c\0\x0c\x3f\0\0\0\0\0"[..], &[kind], &[0; 5]].concat();
    let (id, blob) = (field(3), field(252));
    let rows = rows.iter().map(Vec::as_slice);
    framed(1, &Vec::from_iter([&[2][..], &id, &blob, EOF].into_iter().chain(rows).chain([end])))
}

fn sent(id: i32, blob: &[u8]) -> Vec<u8> {
    [&[0, 0][..], &id.to_le_bytes(), &[254], &(blob.len() as u64).to_le_bytes(), blob].concat()
}

fn row(id: i64, blob: &[u8]) -> Row {
    Row::of([Value::Int(id), Value::Bytes(blob)])
}

/// A driver for a server that serves each connection so, given how many came before it.
fn mock(
    parameters: &str,
    serve: impl Fn(usize, &mut Peer) -> io::Result<()> + Send + Sync + 'static,
) -> Arc<dyn Driver> {
    mock_as("127.0.0.1", parameters, serve)
}

fn mock_as(
    host: &str,
    parameters: &str,
    serve: impl Fn(usize, &mut Peer) -> io::Result<()> + Send + Sync + 'static,
) -> Arc<dyn Driver> {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let port = listener.local_addr().unwrap().port();
    let url = format!("mysql://me:{PASSWORD}@{host}:{port}/d{parameters}");
    std::thread::spawn(move || {
        for (count, socket) in listener.incoming().flatten().enumerate() {
            let serve = serve.clone();
            socket.set_nodelay(true).unwrap();
            std::thread::spawn(move || serve(count, &mut Peer(socket)));
        }
    });
    let tls = Some(Tls { mode: Some(TlsMode::Prefer), ..Tls::default() });
    let settings = Settings { url: SecretUrl::new(url), tls, ..Settings::default() };
    mysql::driver(&Settings { max_connections: 1.try_into().ok(), ..settings }, Path::new(""))
        .unwrap()
}

async fn page(driver: &dyn Driver, bytes: usize) -> Result<Page, Fault> {
    let column = |name: &str| Column { name: name.into(), ..Column::default() };
    let (columns, key) =
        (vec![column("id"), column("b")], vec![KeyPart { column: 0, descending: false }]);
    let table = Table { sql_name: "t".into(), columns, key, ..Table::default() };
    driver.read_page(FirstRows { table: &table, range: KeyRange::ALL, rows: 9 }, bytes).await
}

fn rows(driver: &Arc<dyn Driver>) -> Result<Vec<Row>, Fault> {
    block_on(page(&**driver, usize::MAX)).map(|page| page.rows.into_rows())
}

#[test]
fn rows_are_whole_however_their_packets_arrive() {
    let blob = |size| b"abc".repeat(size / 3 + 1)[..size].to_vec();
    let filling = FULL - sent(0, b"").len();
    let blobs = [0, filling, 1, FULL + filling + 7, 200_000].map(blob);
    let reply = result(&Vec::from_iter(blobs.iter().map(|blob| sent(-1, blob))), EOF);
    let driver = mock("", move |_, peer| {
        peer.answer(&[])?;
        reply[..100].chunks(1).chain([&reply[100..]]).try_for_each(|part| peer.0.write_all(part))
    });
    assert!(rows(&driver).unwrap() == blobs.map(|blob| row(-1, &blob)));
}

#[test]
fn a_reply_that_is_cut_is_a_lost_connection_and_none_causes_a_panic() {
    let reply = result(&[sent(1, b"a"), sent(2, b"b")], EOF);
    let (size, whole) = (reply.len(), reply.clone());
    let driver = mock("", move |count, peer| peer.answer(&whole[..count]));
    for cut in 0..size {
        assert_eq!(rows(&driver).unwrap_err().class(), ErrorClass::Unavailable, "at {cut}");
    }
    assert_eq!(rows(&driver).unwrap(), [row(1, b"a"), row(2, b"b")]);

    // A last packet that is never read keeps each connection from being used again.
    let driver = mock("", move |count, peer| {
        let mut reply = [&reply[..], &framed(0, &[OK])].concat();
        reply[count / 3] = [0, 0xFB, 0xFE][count % 3];
        peer.answer(&reply)
    });
    for count in 0..3 * size {
        assert!(rows(&driver).map_or(true, |rows| rows.len() == 2), "at {}", count / 3);
    }
}

#[test]
fn an_error_among_the_rows_is_no_short_page() {
    let reply = result(&[sent(1, b"a"), sent(2, b"b")], b"\xff\x25\x05#70100Query was interrupted");
    let driver = mock("", move |_, peer| peer.answer(&reply));
    for bytes in [usize::MAX, 0] {
        let fault = block_on(page(&*driver, bytes)).map(drop).unwrap_err();
        assert_eq!(fault.class(), ErrorClass::Unavailable);
        assert!(fault.to_string().ends_with("Query was interrupted (error 1317)"), "{fault}");
    }
}

#[test]
fn a_connection_that_is_left_in_a_reply_or_has_gone_stale_is_not_used_again() {
    let asked = Arc::new(tokio::sync::Notify::new());
    let tell = asked.clone();
    let driver = mock("", move |count, peer| {
        peer.answer(&if count == 0 {
            Vec::new()
        } else {
            result(&[sent(count as i32, b"")], EOF)
        })?;
        tell.notify_one();
        // Like a firewall, it does not tell that the connection is gone until that is used.
        peer.receive().map(drop)
    });
    block_on(async {
        tokio::select! {
            _ = page(&*driver, 0) => panic!("there was no reply"),
            () = asked.notified() => {}
        }
    });
    assert_eq!(rows(&driver).unwrap(), [row(1, b"")]);
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(rows(&driver).unwrap(), [row(2, b"")]);
}

#[test]
fn neither_a_local_file_nor_the_password_is_sent_in_clear_text() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let (keep, told) =
        (heard.clone(), ["does not answer as MySQL", "Connect by TLS", "no RSA key"]);
    // This spelling of loopback passes for another machine.
    let driver =
        mock_as("127.1", "?enable_cleartext_plugin=true&pool_max=3", move |count, peer| {
            let mut bytes = peer.greet()?;
            assert_eq!(bytes[0] & 0x80, 0, "CLIENT_LOCAL_FILES");
            match count {
                0 => peer.accept(2).and_then(|()| peer.send(1, &[b"\xfbCargo.toml"]))?,
                1 => peer.send(2, &[b"\xfemysql_clear_password\0"])?,
                _ => {
                    peer.send(2, &[b"\xfecaching_sha2_password\0aaaaaaaaaaaaaaaaaaaa\0"])?;
                    for (number, more) in [(4, &b"\x01\x04"[..]), (6, b"\x01no key")] {
                        bytes.extend(peer.receive()?);
                        peer.send(number, &[more])?;
                    }
                }
            }
            let rest = peer.0.read_to_end(&mut Vec::new())?;
            keep.lock().unwrap().push((rest, String::from_utf8_lossy(&bytes).contains(PASSWORD)));
            Ok(())
        });
    for told in told {
        let fault = rows(&driver).unwrap_err();
        assert!(fault.class() == ErrorClass::Failed && fault.to_string().contains(told), "{fault}");
    }
    wait_for("the connections to end", || heard.lock().unwrap().len() == told.len());
    assert_eq!(*heard.lock().unwrap(), [(0, false); 3]);
}

#[test]
fn a_proxy_on_this_machine_gets_the_password_as_it_is_if_the_url_allows_that() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    for (parameters, sent) in [("", ""), ("?enable_cleartext_plugin=true", PASSWORD)] {
        let keep = heard.clone();
        let driver = mock(parameters, move |_, peer| {
            peer.greet()?;
            peer.send(2, &[b"\xfemysql_clear_password\0"])?;
            let answer = peer.receive().unwrap_or_default();
            keep.lock().unwrap().push(String::from_utf8(answer).unwrap());
            Ok(())
        });
        rows(&driver).unwrap_err();
        wait_for("the answer", || !heard.lock().unwrap().is_empty());
        assert_eq!(heard.lock().unwrap().pop().unwrap().trim_end_matches('\0'), sent);
    }
}

#[test]
fn a_challenge_that_ends_in_zero_is_signed_whole_after_any_changes_of_plugin() {
    let sign = |seed: &[u8], message: &[u8]| {
        Ed25519KeyPair::from_seed_unchecked(seed).unwrap().sign(message).as_ref().to_vec()
    };
    let driver = mock("", move |_, peer| {
        let (nonce, salt, mut seed) = ([0; 32], [7; 18], [0; 32]);
        peer.greet()?;
        peer.send(2, &[&[&b"\xfeclient_ed25519\0"[..], &nonce].concat()])?;
        assert_eq!(peer.receive()?, sign(PASSWORD.as_bytes(), &nonce));
        peer.send(4, &[&[&b"\xfeparsec\0"[..], &nonce].concat()])?;
        assert!(peer.receive()?.is_empty());
        peer.send(6, &[&[&b"\x01P\0"[..], &salt].concat()])?;
        let (answer, rounds) = (peer.receive()?, 1_024.try_into().unwrap());
        pbkdf2::derive(PBKDF2_HMAC_SHA512, rounds, &salt, PASSWORD.as_bytes(), &mut seed);
        assert_eq!(answer[32..], sign(&seed, &[&nonce, &answer[..32]].concat()));
        peer.accept(8)?;
        peer.0.write_all(&result(&[sent(1, b"")], EOF))
    });
    assert_eq!(rows(&driver).unwrap(), [row(1, b"")]);
}

fn a_pooled_connection_that_was_killed_is_replaced(server: &Server) {
    let source = server.database("CREATE TABLE t (id INT PRIMARY KEY)");
    let driver = source.driver();
    let list = format!(
        "SELECT id FROM information_schema.processlist WHERE user = 'ferry' AND db = '{}'",
        source.name
    );
    block_on(driver.head()).unwrap();
    let [id] = &server.sql(&list)[..] else { panic!("one connection was to be kept") };
    server.sql(&format!("KILL {id}"));
    wait_for("the connection to end", || server.sql(&list).is_empty());
    block_on(driver.head()).unwrap();
}

#[test]
#[ignore = "needs MySQL"]
fn more_than_a_packet_holds_goes_both_ways() {
    let source = MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY, b LONGBLOB)");
    let socket = MYSQL.folder().join("socket");
    let url = format!("mysql://root@localhost/{}?socket={}", source.name, socket.display());
    let settings = Settings { url: SecretUrl::new(url), ..Settings::default() };
    let (driver, writer) = (source.driver(), mysql::writer(&settings, Path::new("")).unwrap());
    let blob = b"abcdefg".repeat(FULL / 7 + 1);
    let rows = [row(1, &blob), row(2, b"")];
    block_on(async {
        let table = driver.catalog().await.unwrap().tables[0].clone();
        let mut writing = writer.begin().await.unwrap();
        writing.insert(&table, &[0, 1], &rows).await.unwrap().unwrap();
        // It is not committed, which spares the other tests such an event in their log.
        let keys = [1, 2].map(|id| Row::of([Value::Int(id)]));
        assert!(writing.lock(&table, &[0], &keys).await.unwrap().unwrap() == rows);
        let long = Row::of([Value::Bytes(&blob[..FULL / 2 + 1])]);
        assert!(driver.read_where(&table, &[1], &[long]).await.unwrap().is_empty());
    });
}
