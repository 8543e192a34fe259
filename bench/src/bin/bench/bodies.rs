//! JSON bodies of several shapes, the same in every run.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Body {
    Empty,
    /// One payment, in 200 bytes.
    Payment,
    /// An array of orders, of about this many bytes.
    Orders(usize),
    /// An array of decimal numbers, of about this many bytes.
    Numbers(usize),
    /// The same with all 17 digits of a double, some with an exponent.
    Doubles(usize),
    /// A document with one long string, of about this many bytes.
    Text(usize),
    /// An object with this many members, in no order.
    Members(usize),
}

const PAYMENT: &str = r#"{"customerId":"cus_8f3a1c92d7e64b05","currency":"EUR","sum":1249.50,"description":"Order 48213: two chairs, one desk lamp","capture":true,"meta":{"orderId":48213,"channel":"web","traceId":"4bf92f35"}}"#;

impl Body {
    pub(crate) fn text(self) -> String {
        let mut random = StdRng::seed_from_u64(7);
        let mut number = |below: u64| random.random_range(0..below);
        match self {
            Self::Empty => String::new(),
            Self::Payment => PAYMENT.into(),
            Self::Orders(bytes) => array(bytes, || {
                format!(
                    r#"{{"sku":"SKU-{:08}","quantity":{},"price":{}.{:02},"gift":false,"tags":["new","sale"],"ship":{{"to":"{} Rue de l'\u00c9glise","country":"FR","zip":"{:05}"}}}}"#,
                    number(100_000_000),
                    number(9) + 1,
                    number(5000),
                    number(100),
                    number(200),
                    number(100_000),
                )
            }),
            Self::Numbers(bytes) => array(bytes, || format!("{}.{:06}", number(180), number(1_000_000))),
            Self::Doubles(bytes) => array(bytes, || {
                let double = number(1 << 53) as f64 / 10_f64.powi(12 + number(11) as i32);
                serde_json::Value::from(double).to_string()
            }),
            Self::Text(bytes) => {
                let text: String = (0..bytes / 8).map(|_| format!("{:07x} ", number(1 << 28))).collect();
                format!(r#"{{"name":"scan.txt","content":"{text}"}}"#)
            }
            Self::Members(count) => {
                let members: Vec<_> = (0..count)
                    .map(|index| format!(r#""user-{:x}-{index}":{index}"#, number(1 << 32)))
                    .collect();
                format!("{{{}}}", members.join(","))
            }
        }
    }
}

impl std::fmt::Display for Body {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = |bytes: usize| {
            if bytes < 1_000_000 {
                format!("{} KB", bytes / 1000)
            } else {
                format!("{} MB", bytes / 1_000_000)
            }
        };
        match *self {
            Self::Empty => f.write_str("no body"),
            Self::Payment => f.write_str("a payment of 200 B"),
            Self::Orders(bytes) => write!(f, "{} of orders", size(bytes)),
            Self::Numbers(bytes) => write!(f, "{} of numbers", size(bytes)),
            Self::Doubles(bytes) => write!(f, "{} of doubles", size(bytes)),
            Self::Text(bytes) => write!(f, "{} in one string", size(bytes)),
            Self::Members(count) => write!(f, "an object of {} members", crate::report::whole(count as f64)),
        }
    }
}

fn array(bytes: usize, mut item: impl FnMut() -> String) -> String {
    let mut text = format!("[{}", item());
    while text.len() < bytes {
        text.push(',');
        text.push_str(&item());
    }
    text + "]"
}
