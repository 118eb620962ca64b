# ruff: noqa: E501, RUF001
"""The text that a model is calibrated on by default. It has 4,000 to 5,000 tokens."""

from uqff.running.texts import Passage

PASSAGES: tuple[Passage, ...] = (
    "The Hanseatic League was a loose association of merchant towns that dominated trade on the Baltic and the North Sea from the 13th to the 15th century. It had no army, treasury or written constitution; its Diet, first held in Lübeck in 1356, met irregularly, and many members never sent a delegate. Cargoes of timber, furs, wax and rye went west, while Flemish cloth and French salt came back. Historians disagree about why it declined, but most point to Dutch competition and the growing power of Sweden and Muscovy.",
    '''def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the union of closed intervals, sorted by their start."""
    if not intervals:
        return []
    result = []
    for start, end in sorted(intervals, key=lambda pair: pair[0]):
        if start > end:
            raise ValueError(f"invalid interval: {start!r} > {end!r}")
        if result and start <= result[-1][1]:  # overlaps the previous one
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result''',
    "Der Stadtrat hat am Dienstagabend nach langer Debatte beschlossen, die alte Brücke über den Fluss nicht abzureißen, sondern für rund 4,2 Millionen Euro zu sanieren. Während der Bauarbeiten, die voraussichtlich im März beginnen, müssen Autofahrer mit erheblichen Umwegen rechnen. „Wir wissen, dass wir den Anwohnern viel zumuten“, sagte die Bürgermeisterin.",
    (
        "My sourdough keeps coming out dense and gummy. What am I doing wrong?",
        "The most likely cause is under-fermentation. Try these in order:\n\n1. **Check your starter.** It should double within 4 to 6 hours of feeding.\n2. **Extend the first rise** until the dough has grown by half and jiggles.\n3. **Let it cool** for two hours before you slice it.\n\nHow warm is your kitchen? That changes the timing a lot.",
    ),
    '"You\'re late," she said, without looking up from the stove.\n\nHe shook the rain off his coat and hung it on the only hook that wasn\'t broken. He had rehearsed an excuse all the way from the station, but now it seemed too small for the room.\n\n"I went to see Dad."\n\nThe spoon stopped. For a while there was nothing but the ticking of the pipes, and somewhere below them a dog that wouldn\'t give up. "And?" she asked at last. "Did he know who you were?"',
    "Les abeilles sauvages, bien moins connues que leur cousine domestique, assurent pourtant une grande partie de la pollinisation. La plupart vivent seules et creusent leur nid dans le sol. Depuis une trentaine d'années, leurs populations diminuent à cause de la disparition des haies et de l'usage des pesticides.",
    """static int read_exact(int fd, void *buf, size_t len)
{
	uint8_t *p = buf;

	while (len > 0) {
		ssize_t n = read(fd, p, len);
		if (n < 0 && errno == EINTR)
			continue;	/* interrupted by a signal */
		if (n <= 0)
			return n == 0 ? -EIO : -errno;
		p += n;
		len -= (size_t)n;
	}
	return 0;
}""",
    "Background: Insulin resistance precedes type 2 diabetes by years, yet the role of sleep remains unclear. Methods: We followed 1,248 adults (mean age 47.3 years; 54% women) and measured fasting glucose, HbA1c and C-reactive protein at baseline and after 36 months. Results: Participants who slept less than 6 h per night had a higher risk of impaired glucose tolerance (OR 1.62, 95% CI 1.18-2.21; p = 0.003). The association was attenuated, but not abolished, after adjustment for body mass index. These findings suggest that inflammation may mediate part of the effect.",
    "春天到了，山里的雪慢慢融化，河水也变得越来越急。村里的人开始准备种地，孩子们每天走一个小时的路去上学。",
    r"""**Theorem.** Let $f\colon [a,b] \to \mathbb{R}$ be continuous. Then $f$ is bounded.

*Proof.* Suppose not. For every $n \ge 1$ choose $x_n$ with $|f(x_n)| > n$. By compactness, some subsequence converges to a point $x \in [a,b]$, and hence $\lim_{k \to \infty} f(x_{n_k}) = f(x)$, a contradiction. Moreover,
\[ \left| \int_a^b f(t)\,dt \right| \le (b-a) \sup_t |f(t)|. \]""",
    "Shares of regional lenders fell sharply on Thursday after the central bank signaled that interest rates would stay high well into next year. The benchmark index closed down 1.8%, its worst day since October, while the yield on 10-year government bonds rose to 4.35%. Officials said inflation had eased but remained above the 2% target. Analysts warned that small businesses, many of which borrowed heavily during the pandemic, would be hit hardest. A spokesperson for the finance ministry declined to comment.",
    """export async function fetchOrders(userId, { page = 1, signal } = {}) {
  const response = await fetch(`/api/v2/users/${userId}/orders?page=${page}`, { signal });
  if (!response.ok) {
    throw new Error(`Request failed with status ${response.status}`);
  }
  const { items } = await response.json();
  return items.filter((item) => item.status !== 'cancelled').map(({ id, total }) => ({ id, total }));
}""",
    "Als ich ein Kind war, verbrachten wir jeden Sommer bei meiner Großmutter auf dem Land. Morgens roch das ganze Haus nach Kaffee und frischem Brot, und niemand fragte, wohin wir gingen, solange wir vor Einbruch der Dunkelheit zurück waren. Erst viele Jahre später habe ich verstanden, wie wenig Geld sie eigentlich hatte.",
    (
        "A train covers 180 km in 2 hours 15 minutes. How long does it need for 300 km at the same speed?",
        "First find the speed. 2 hours 15 minutes is 2.25 hours, so the speed is 180 / 2.25 = 80 km/h.\n\nThen 300 / 80 = 3.75 hours.\n\nThe answer is **3 hours and 45 minutes**.",
    ),
    "7.2 Termination. Either party may terminate this Agreement upon thirty (30) days' written notice if the other party materially breaches any of its obligations and fails to cure such breach within that period. IN NO EVENT SHALL THE SUPPLIER BE LIABLE FOR INDIRECT OR CONSEQUENTIAL DAMAGES. The court held that the clause was unenforceable, because the plaintiff had no reasonable opportunity to review it, and remanded the case for further proceedings.",
    "El mercado abre a las siete de la mañana, cuando todavía hace fresco. Los vendedores colocan la fruta con cuidado y discuten sobre el partido de anoche. —¿Cuánto cuesta el kilo de tomates? —pregunta una señora. Aunque los precios han subido mucho este año, nadie quiere comprar en otro sitio.",
    """## Installation

Requires Python 3.10 or later. To build from source, run:

```bash
cd build && cmake -DCMAKE_BUILD_TYPE=Release .. && make -j"$(nproc)"
for f in logs/*.log; do grep -c "ERROR" "$f" || true; done
```

| Option | Default | Description |
|--------|---------|-------------|
| `--port` | 8080 | The port to listen on |
| `--verbose` | false | Print every request |

See [the guide](docs/guide.md) for details.""",
    "honestly I wasn't expecting much for $40 but these headphones are great?? battery lasts like 3 days, and they don't fall out when I run. only complaint is the app, which is a total mess lol. Has anyone else had it log them out every single time? EDIT: nvm, reinstalling fixed it. Thanks guys! 😊",
    "Зимой в нашем городе темнеет очень рано. После работы люди спешат домой, и только в библиотеке до позднего вечера горит свет.",
    """class RateLimiter:
    def __init__(self, capacity, refill_per_second=1.0):
        self.capacity = capacity
        self._tokens = float(capacity)
        self._rate = refill_per_second
        self._last = time.monotonic()

    def allow(self, cost=1):
        now = time.monotonic()
        self._tokens = min(self.capacity, self._tokens + (now - self._last) * self._rate)
        self._last = now
        if self._tokens < cost:
            logger.warning("rejected request of cost %d", cost)
            return False
        self._tokens -= cost
        return True""",
    "A star spends most of its life fusing hydrogen into helium, with the pressure of hot gas balancing its own gravity. When the core runs out of fuel, it contracts and heats up, and the outer layers swell. What happens next depends almost entirely on mass. A star like the Sun sheds its envelope and leaves a white dwarf about the size of the Earth, whereas one that is more than eight times as heavy burns carbon, oxygen and silicon in turn, until its iron core collapses in less than a second.",
    "Die Photosynthese ist ein biochemischer Vorgang, bei dem Pflanzen, Algen und einige Bakterien Lichtenergie in chemische Energie umwandeln. Dabei werden aus Kohlenstoffdioxid und Wasser energiereiche Verbindungen aufgebaut; als Nebenprodukt entsteht Sauerstoff. Ihre Geschwindigkeit hängt unter anderem von der Temperatur und der Beleuchtungsstärke ab.",
    """SELECT c.name, COUNT(*) AS orders, SUM(o.amount) AS revenue
FROM customers c
LEFT JOIN orders o ON o.customer_id = c.id
WHERE o.created_at >= '2023-01-01' AND c.country IN ('DE', 'US')
GROUP BY c.name
ORDER BY revenue DESC LIMIT 10;

{"id": 90417, "type": "invoice", "paid": false, "tags": ["urgent", "b2b"], "address": {"city": "Oslo", "zip": null}}""",
    (
        "Write a Python function that counts the words in a file.",
        'Here is a short version:\n\n```python\nfrom collections import Counter\n\ndef count_words(path):\n    with open(path, encoding="utf-8") as f:\n        return Counter(f.read().lower().split())\n```\n\nIt ignores case, but punctuation stays attached to the words. Use a regular expression if that matters.',
    ),
    "It is tempting to think that a promise binds us only because breaking it would do harm. Yet suppose that I promise a dying friend to scatter her ashes at sea, and that nobody else will ever know. Most people feel that I still ought to do it. If they are right, then some of our duties cannot be reduced to consequences; if they are wrong, we need to explain why the illusion is so stubborn, and why societies that lack it seem to fare so badly.",
    "駅の近くに小さな本屋があります。店の主人はいつも静かに新聞を読んでいて、お客さんが来るとゆっくり顔を上げます。",
    """pub fn parse_header(input: &[u8]) -> Result<Header, Error> {
    let (magic, rest) = input.split_at_checked(4).ok_or(Error::TooShort)?;
    match magic {
        b"RIFF" => Ok(Header { kind: Kind::Riff, len: rest.len() as u32 }),
        _ => Err(Error::Unknown(magic.to_vec())),
    }
}

func (s *Server) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.conn.Close(); err != nil {
		return fmt.Errorf("close: %w", err)
	}
	return nil
}""",
    " = = Reception = = \n\n The album was released in September 1997 and reached number 14 in the United Kingdom , where it was later certified gold . Critics praised the band 's songwriting , although several found the production too polished . A tour of North America and Japan followed , during which the drummer left the group . In a retrospective review , one magazine ranked it among the most influential records of the decade .",
    "La città fu fondata dai Romani e conserva ancora oggi gran parte delle mura antiche. Ogni estate migliaia di turisti vengono a visitarla.\n\nO governo anunciou ontem que não vai aumentar os impostos, mas a oposição quer saber de onde virá o dinheiro.\n\nHet regende de hele dag, dus we zijn gewoon thuis gebleven.",
    "When a process touches a page that is not in memory, the processor raises a fault and control passes to the kernel. The handler looks up the mapping, allocates a frame and, if the page is backed by a file, schedules a read. Note that the call may block. If the argument is omitted or None, the default timeout is used; otherwise it must be a non-negative number of seconds. An exception raised in the callback is propagated to the caller, and the object is left in an unspecified but valid state.",
    (
        "Kannst du mir kurz erklären, was der Unterschied zwischen Wetter und Klima ist?",
        "Gern! Das Wetter beschreibt den Zustand der Atmosphäre an einem bestimmten Ort zu einer bestimmten Zeit. Vom Klima spricht man dagegen, wenn man viele solcher Messungen über mindestens 30 Jahre zusammenfasst.",
    ),
    """<div class="card" id="profile">
  <img src="/static/avatar.png" alt="Avatar" width="64">
  <a href="https://example.com/settings?tab=2">Settings</a>
</div>
<style>.card { display: flex; margin: 0 auto; color: #3a3f47; }</style>

services:
  db:
    image: postgres:16
    ports: ["5432:5432"]""",
    'The visitors took the lead after just nine minutes, when a deflected free kick wrong-footed the goalkeeper, and should have had a second before half-time. But the hosts, who had lost four of their last five matches, came out transformed. Two goals in six minutes turned the game, and the 2-1 win lifts them to twelfth in the table. "I\'m proud of the players," their coach said afterwards. "Nobody gave us a chance."',
    "오늘은 날씨가 좋아서 친구와 공원에 갔다.\n\nيذهب الطلاب إلى المدرسة في الصباح.\n\nमुझे किताबें पढ़ना पसंद है।\n\nWczoraj wieczorem długo rozmawialiśmy o przyszłości. Yarın sabah erken kalkmam gerekiyor.",
    """public class Inventory {
    private final Map<String, Integer> stock = new HashMap<>();

    /**
     * Removes items from the stock.
     * @param count how many to remove
     */
    public synchronized void remove(String name, int count) {
        int present = stock.getOrDefault(name, 0);
        if (present < count) throw new IllegalStateException("Only " + present + " left");
        stock.put(name, present - count);
    }
}

template <typename T>
void scale(std::vector<T>& v, const T& k) { for (size_t i = 0; i < v.size(); ++i) v[i] *= k; }""",
    "Heat two tablespoons of olive oil in a heavy pan and cook the onion gently until soft, about 10 minutes. Add the garlic, cumin and a pinch of salt, then stir in 250 g of red lentils and 1 litre of stock. Simmer, partly covered, until they fall apart. Serve with lemon and plenty of black pepper.\n\nDear colleagues,\n\nPlease note that Friday's meeting has been moved to 2:30 p.m. Let me know by tomorrow if you are unable to attend.\n\nKind regards",
    "Sehr geehrte Damen und Herren,\n\nhiermit kündige ich meinen Vertrag fristgerecht zum 31. Dezember. Bitte bestätigen Sie mir den Eingang dieses Schreibens und löschen Sie meine personenbezogenen Daten, soweit keine gesetzliche Pflicht zur Aufbewahrung besteht.\n\nMit freundlichen Grüßen",
    "Which of the following best explains why prices tend to rise when supply falls?\nA. Demand becomes perfectly elastic\nB. Buyers compete for fewer goods\nC. Production costs decrease\nD. Governments lower taxes\nAnswer: B\n\nThe tide goes out, and leaves behind\na mile of sky upon the sand;\nI walk on clouds, and do not mind\nhow far I wander from the land.",
    """import numpy as np
import pandas as pd

df = pd.read_csv("data/measurements.csv", parse_dates=["date"]).dropna(subset=["value"])
x = np.log1p(df["value"].to_numpy())
print(df.groupby("site")["value"].mean().round(2))

Traceback (most recent call last):
  File "train.py", line 42, in <module>
    loss = model(batch)
TypeError: 'NoneType' object is not callable""",
    "By the spring of 1917 the war had exhausted every army in Europe. Bread was rationed in the capital, the railways were failing, and soldiers sent to break up the strikes joined them instead. Within a week the Tsar had abdicated. The Provisional Government that replaced him promised elections and land reform, but it chose to go on fighting, and that decision, more than any other, cost it the support of the peasants and of the garrison in Petrograd.",
)
