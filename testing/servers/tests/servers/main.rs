//! The servers, the relay and the process helper do what other tests rely on.

mod process;
mod real;
mod relay;

fn listens(port: u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
}
