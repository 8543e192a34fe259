use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use onceward_servers::Relay;

struct Rig {
    relay: Relay,
    server: TcpListener,
}

impl Rig {
    fn new() -> Self {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Relay::to(&format!("x://u:p@{}/db?a=b", server.local_addr().unwrap()));
        assert_eq!(relay.url(), format!("x://u:p@127.0.0.1:{}/db?a=b", relay.port()));
        Self { relay, server }
    }

    /// The client's end and the server's end of a new connection.
    fn connect(&self) -> (TcpStream, TcpStream) {
        let client = TcpStream::connect(("127.0.0.1", self.relay.port())).unwrap();
        (client, self.server.accept().unwrap().0)
    }
}

fn deliver(mut from: &TcpStream, mut to: &TcpStream, bytes: &[u8]) {
    from.write_all(bytes).unwrap();
    let mut received = vec![0; bytes.len()];
    to.read_exact(&mut received).unwrap();
    assert_eq!(received, bytes);
}

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.read(&mut [0]).unwrap_or(0) == 0
}

#[test]
fn a_cut_closes_and_refuses_until_it_is_mended() {
    let rig = Rig::new();
    let (client, server) = rig.connect();
    deliver(&client, &server, b"hello");
    rig.relay.cut();
    assert!(is_closed(&client) && is_closed(&server));
    onceward_servers::wait_until("it refuses", || !crate::listens(rig.relay.port()));
    rig.relay.mend();
    let (client, server) = rig.connect();
    deliver(&server, &client, b"again");
}

#[test]
fn a_stall_holds_bytes_back_until_it_is_mended() {
    let rig = Rig::new();
    let (mut client, mut server) = rig.connect();
    rig.relay.stall();
    client.write_all(b"x").unwrap();
    server.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    assert!(server.read(&mut [0]).is_err());
    rig.relay.mend();
    server.set_read_timeout(None).unwrap();
    assert_eq!(server.read(&mut [0]).unwrap(), 1);
}

#[test]
fn only_the_first_reply_to_a_marker_is_lost_even_if_the_marker_is_split() {
    let rig = Rig::new();
    rig.relay.drop_reply_to(b"claim");
    let (client, mut server) = rig.connect();
    deliver(&client, &server, b"cla");
    deliver(&server, &client, b"still passes");
    deliver(&client, &server, b"im");
    server.write_all(b"lost").unwrap();
    assert!(is_closed(&client));
    assert_eq!(rig.relay.dropped(), 1);

    let (client, server) = rig.connect();
    deliver(&client, &server, b"claim");
    deliver(&server, &client, b"passes");
    assert_eq!(rig.relay.dropped(), 1);
}
