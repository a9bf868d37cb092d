"""List the words of synthetic requests. Any edit changes the requests that a seed generates."""

NAMES = (
    "Ada", "Amir", "Anna", "Ben", "Carla", "Chen", "Clara", "Daniel", "Diego", "Elena", "Emma", "Felix", "Grace",
    "Hana", "Henry", "Ida", "Ivan", "Jack", "Julia", "Karim", "Laura", "Leo", "Lucy", "Marco", "Maria", "Mei", "Nadia",
    "Nina", "Noah", "Olga", "Omar", "Oscar", "Paul", "Priya", "Rosa", "Ruth", "Sam", "Sara", "Simon", "Sofia", "Tara",
    "Theo", "Tom", "Uma", "Vera", "Victor", "Wendy", "Yara", "Yusuf", "Zoe", "Alice", "Bruno", "Celia", "David", "Erik",
    "Fiona", "George", "Hugo", "Irene", "James", "Kate", "Liam", "Mona", "Nora", "Otto", "Peter", "Rita", "Steven",
    "Tina", "Walter",
)  # fmt: skip
CITIES = (
    "Athens", "Berlin", "Boston", "Cairo", "Chicago", "Delhi", "Denver", "Dublin", "Geneva", "Lagos", "Lima", "Lisbon",
    "London", "Madrid", "Milan", "Nairobi", "Oslo", "Paris", "Prague", "Rome", "Seoul", "Sydney", "Tokyo", "Toronto",
    "Vienna", "Warsaw",
)  # fmt: skip
JOBS = (
    "baker", "banker", "builder", "carpenter", "chef", "chemist", "dentist", "doctor", "driver", "farmer", "gardener",
    "judge", "lawyer", "librarian", "mechanic", "nurse", "painter", "pilot", "plumber", "sailor", "singer", "tailor",
    "teacher", "writer",
)  # fmt: skip
PETS = (
    "cat", "dog", "duck", "ferret", "goat", "goldfish", "hamster", "horse", "lizard", "parrot", "pony", "rabbit",
    "snake", "turtle",
)  # fmt: skip
PRODUCTS = (
    "backpack", "blender", "book", "camera", "chair", "film", "game", "guitar", "headset", "hotel", "jacket", "kettle",
    "keyboard", "lamp", "laptop", "mattress", "meal", "phone", "printer", "restaurant", "sofa", "tent", "toaster",
    "watch",
)  # fmt: skip
POSITIVE_SENTENCES = (
    "I loved it", "It was wonderful", "It was worth every penny", "I would happily recommend it",
    "It was better than I expected", "The quality is excellent", "It made my whole week", "I have no complaints",
    "My family enjoyed it too", "I would choose it again", "It was a pleasant surprise", "I am very happy with it",
)  # fmt: skip
NEGATIVE_SENTENCES = (
    "I hated it", "It was terrible", "It was a waste of money", "I would never recommend it",
    "It was worse than I expected", "The quality is awful", "It ruined my whole week", "I want a refund",
    "My family disliked it too", "I regret choosing it", "It was a bad surprise", "I am very unhappy with it",
)  # fmt: skip
STORY_SETTINGS = (
    "a harbour at dawn", "a mountain village", "a night train", "an old library", "a desert market", "a space station",
    "a flooded city", "a lighthouse", "a winter forest", "a busy kitchen", "a quiet museum", "an island school",
)  # fmt: skip
SKILLS = (
    "bake bread", "save money", "sleep better", "learn a language", "train for a race", "grow tomatoes",
    "write a letter", "plan a trip", "fix a bicycle", "give a speech", "take good photos", "keep a house tidy",
)  # fmt: skip
