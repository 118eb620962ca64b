# ruff: noqa: E501, RUF001
"""The text that models are compared on by default. It has 2,000 to 3,000 tokens."""

from uqff.running.texts import Passage

PASSAGES: tuple[Passage, ...] = (
    "Mangroves grow where few other trees can, in the salty mud between the tides of tropical coasts. Some species filter out most of the salt at their roots, and others excrete it through their leaves. Because the sediment holds almost no oxygen, they breathe through roots that stand above the water. A belt of forest a few hundred metres wide can take much of the force out of a storm surge, and it shelters the young of many fish that are later caught offshore. Even so, large areas were cleared in the 1980s and 1990s to make room for shrimp farms, many of which were abandoned within ten years.",
    '''def shortest_paths(graph, source):
    """Return the distance from source to every node that it reaches."""
    distances = {source: 0}
    queue = [(0, source)]
    while queue:
        distance, node = heapq.heappop(queue)
        if distance > distances[node]:
            continue
        for neighbour, weight in graph.get(node, ()):
            candidate = distance + weight
            if candidate < distances.get(neighbour, math.inf):
                distances[neighbour] = candidate
                heapq.heappush(queue, (candidate, neighbour))
    return distances''',
    "Wer im Herbst einen Obstbaum pflanzen möchte, sollte zunächst den Boden prüfen. Das Loch muss etwa doppelt so breit sein wie der Wurzelballen, und ein Pfahl gibt dem jungen Stamm in den ersten Jahren Halt. Wichtig ist außerdem, dass in der Nähe eine zweite Sorte blüht, denn die meisten Äpfel können sich nicht selbst befruchten.",
    (
        "I have a job interview tomorrow and I'm really nervous. Any advice?",
        "That's completely normal. A few things help:\n\n- Prepare two or three stories about problems you solved, and say them aloud once.\n- Read the job posting again, and write down a question of your own.\n- Plan your route tonight, so that the morning is calm.\n\nIf your mind goes blank, it's fine to ask for a moment to think.",
    ),
    'The ferry did not come that evening, nor the next. Marta took a room above the chandler\'s shop and spent her days walking the length of the harbour wall, counting the boats as though one of them might have been overlooked. On the third morning an old man who was mending a net asked her what was so urgent on the mainland.\n\n"Nothing," she said, and was surprised to find that it was true.\n\nHe nodded, and moved his bucket so that she could sit down.',
    "Le musée, fermé depuis deux ans pour travaux, rouvrira ses portes au public samedi prochain. Les visiteurs y découvriront une nouvelle salle consacrée à la photographie, ainsi qu'une centaine d'œuvres qui n'étaient jamais sorties des réserves. L'entrée sera gratuite pendant tout le week-end.",
    """struct node *list_reverse(struct node *head)
{
    struct node *prev = NULL;

    while (head != NULL) {
        struct node *next = head->next;
        head->next = prev;
        prev = head;
        head = next;
    }
    return prev;
}

function debounce(callback, delay = 250) {
  let timer;
  return (...args) => {
    clearTimeout(timer);
    timer = setTimeout(() => callback(...args), delay);
  };
}""",
    "The transport authority said on Monday that the new tram line would open eight months late and cost 14% more than planned. Engineers found water mains that appeared on no map, and two suppliers went bankrupt during construction. Shop owners along the route, some of whom say that their takings have halved, are demanding compensation. An independent review is expected to report in June.",
    r"""Let $A$ be a real symmetric $n \times n$ matrix, and let $Av = \lambda v$ and $Aw = \mu w$ with $\lambda \ne \mu$. Then
$$\lambda \langle v, w \rangle = \langle Av, w \rangle = \langle v, Aw \rangle = \mu \langle v, w \rangle,$$
so the two eigenvectors are orthogonal. By induction on the dimension, there is an orthonormal basis in which $A$ is diagonal.""",
    "Mi hermano aprendió a tocar la guitarra a los cuarenta años. Al principio le dolían los dedos y los vecinos se quejaban del ruido, pero siguió practicando todas las noches. Ahora toca los viernes en un bar del barrio.",
    (
        "How do I undo my last git commit but keep the changes?",
        "Use a soft reset:\n\n```sh\ngit reset --soft HEAD~1\n```\n\nThe commit disappears, and its changes stay staged. If you have already pushed it, use `git revert HEAD` instead, which adds a new commit and leaves the history alone.",
    ),
    "Vaccines work by showing the immune system a harmless likeness of a pathogen. Cells in the lymph nodes that happen to recognize it multiply, and over several weeks their antibodies come to bind more and more tightly. Most of these cells die once the stimulus is gone, but some persist for decades. That is why a second dose, given after an interval, usually produces a faster and stronger response than the first, and why protection against severe disease often outlasts protection against infection.",
    "这家饭馆已经开了二十多年，菜单几乎没有变过。每到中午，门口总是排着很长的队。\n\nПоезд опоздал на два часа, и мы приехали домой только ночью.",
    """UPDATE accounts SET balance = balance - 100 WHERE id = 7 AND balance >= 100;
CREATE INDEX idx_events_user ON events (user_id, created_at DESC);

[server]
host = "127.0.0.1"
workers = 4
timeout_seconds = 30

2024-03-18 09:41:07 WARN  connection pool exhausted, retrying in 500 ms (attempt 2 of 5)""",
    "Die Erfindung des Buchdrucks mit beweglichen Lettern veränderte Europa innerhalb weniger Jahrzehnte. Bücher, die zuvor in monatelanger Arbeit abgeschrieben worden waren, ließen sich nun in hoher Auflage herstellen. Dadurch sanken die Preise, und neue Gedanken verbreiteten sich schneller, als Kirche und Obrigkeit sie verbieten konnten.",
    "A tenant who wishes to end the lease early must give two months' notice in writing. The deposit shall be returned within 21 days of the handover, less the reasonable cost of repairing any damage beyond ordinary wear and tear. Nothing in this section limits any right that the tenant has by statute.\n\nso we finally tried the new ramen place downtown and tbh it was kind of mid? broth was fine, but we waited 50 min for a table. might go back on a weekday, idk",
    "Money is useful only because other people will accept it, and they accept it only because they expect the same of others. This circle can hold for centuries, and it can break in a few months. When prices double every week, wages are spent on the day they are paid, shops keep goods off the shelves, and savers lose what borrowers gain. Such episodes have rarely ended gradually. They tend to stop all at once, when a government convinces the public that it will no longer pay its bills by printing.",
)
